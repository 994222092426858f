// Requests to the server. URLs are relative, so they inherit the token in the page's path.

const TIMEOUT_MS = 60_000;

export class RequestError extends Error {
  /**
   * @param {string} message
   * @param {number} status The HTTP status, or 0 if there was no response.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} imageId
 * @param {string} resource
 */
export function getImageUrl(imageId, resource) {
  return `api/images/${encodeURIComponent(imageId)}/${resource}`;
}

/**
 * @param {string} method
 * @param {string} url
 * @param {object} [body]
 */
export async function sendRequest(method, url, body) {
  const response = await fetch(url, {
    method,
    headers: { "Content-Type": "application/json" },
    body: body ? JSON.stringify(body) : null,
    signal: AbortSignal.timeout(TIMEOUT_MS),
  }).catch(() => {
    throw new RequestError("The server does not respond. Check that dgseg label is running.", 0);
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new RequestError(error ?? `The server failed with status ${response.status}.`, response.status);
}

/**
 * @template T
 * @param {string} method
 * @param {string} url
 * @param {object} [body]
 * @returns {Promise<T>}
 */
export async function requestJson(method, url, body) {
  return (await sendRequest(method, url, body)).json();
}

/**
 * @param {string} imageId
 * @param {"labels" | "prediction"} layer
 */
export async function fetchMask(imageId, layer) {
  const response = await sendRequest("GET", getImageUrl(imageId, layer));
  return { mask: new Uint8Array(await response.arrayBuffer()), headers: response.headers };
}

/** @param {unknown} error */
export function getErrorMessage(error) {
  return error instanceof Error ? error.message : String(error);
}
