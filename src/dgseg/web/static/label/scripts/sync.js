// Polls the server for what changes without this tab: predictions, the training, and other tabs' edits.

/** @import { Status } from "./types.js" */
import { getErrorMessage, requestJson } from "./api.js";
import { loadLabels, loadPrediction } from "./layers.js";
import { getCurrentInfo, requestRender, state, updateClasses } from "./state.js";

const [REFITTING_INTERVAL_MS, BUSY_INTERVAL_MS, IDLE_INTERVAL_MS] = [100, 400, 1500];

let timer = 0;
let runningSync = Promise.resolve();
/** @type {Promise<void> | null} */
let queuedSync = null;

/** Resolves after a poll that starts later than this call. Polls never overlap. */
export function syncState() {
  queuedSync ??= runningSync.then(() => {
    queuedSync = null;
    runningSync = pollServer();
    return runningSync;
  });
  return queuedSync;
}

async function pollServer() {
  clearTimeout(timer);
  try {
    await fetchChanges();
    state.connectionError = null;
  } catch (error) {
    state.connectionError = getErrorMessage(error);
  }
  requestRender();
  timer = setTimeout(syncState, getPollInterval());
}

function getPollInterval() {
  const { status } = state;
  if (!status || state.connectionError || document.hidden) return IDLE_INTERVAL_MS;
  if (status.is_refitting) return REFITTING_INTERVAL_MS;
  const isWaitingForModel = status.model !== "failed" && !status.is_prediction_ready;
  const isWaitingForSam = status.sam !== "failed" && status.sam !== "disabled" && !status.is_embedding_ready;
  return isWaitingForModel || isWaitingForSam ? BUSY_INTERVAL_MS : IDLE_INTERVAL_MS;
}

async function fetchChanges() {
  const { image, imageId, status: previous } = state;
  const query = new URLSearchParams({ cursor: String(state.cursor), ...(imageId && { image_id: imageId }) });
  /** @type {Status} */
  const status = await requestJson("GET", `api/status?${query}`);
  for (const info of status.images) state.images.set(info.id, info);
  Object.assign(state, { status, cursor: status.cursor });
  updateClasses();
  requestRender();

  const requests = [];
  const hasTrainingChanged = status.training.state !== previous?.training.state;
  if (image && image === state.image) {
    if (hasTrainingChanged) image.modelRevision = null; // a new model counts its revisions from the start
    if (getCurrentInfo()?.revision !== image.revision) requests.push(loadLabels(image));
    if (status.is_prediction_ready && status.model_revision !== image.modelRevision) {
      requests.push(loadPrediction(image, status.model_revision));
    }
  }
  if (!state.model || status.cursor !== previous?.cursor || hasTrainingChanged) {
    requests.push(loadModelSummary());
  }
  await Promise.all(requests);
}

async function loadModelSummary() {
  state.model = await requestJson("GET", "api/model");
}
