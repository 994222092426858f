// Opening images, and the actions on a whole image.

/** @import { OpenImage } from "./types.js" */
import { getErrorMessage, getImageUrl, requestJson, sendRequest } from "./api.js";
import { cancelDraft } from "./draft.js";
import { queueEdit, queueWrite, stepHistory } from "./edits.js";
import { loadLabels } from "./layers.js";
import { getCurrentInfo, requestRender, state } from "./state.js";
import { syncState } from "./sync.js";
import { TaskQueue } from "./task_queue.js";
import { showToast } from "./toast.js";
import { fitImage } from "./viewport.js";

const MAX_SKIPPED_COUNT = 20;

/** @type {string[]} The images that the user has left through "Suggest next", latest last. */
let skippedIds = [];
let openCount = 0;
/** Keeps the order of the user's navigation while a suggestion is pending. */
const navigationQueue = new TaskQueue();
/** @type {OpenImage | null} */
let acceptingImage = null;
/** @type {Map<string, { is_test: boolean }>} By image, the latest change of split that no poll has listed yet. */
const pendingSplits = new Map();

/** @param {string} imageId */
export function openImage(imageId) {
  return navigationQueue.run(() => void loadImage(imageId));
}

/** @param {number} step */
export function openAdjacent(step) {
  return navigationQueue.run(() => {
    const imageId = getAdjacentId(step);
    if (imageId) loadImage(imageId);
  });
}

/** @returns {Promise<boolean>} Whether an image was left to suggest. */
export function openSuggested() {
  return navigationQueue.run(loadSuggested);
}

/** @param {string} imageId */
async function loadImage(imageId) {
  const requestIndex = ++openCount;
  Object.assign(state, { imageId, image: null, imageError: null, stroke: null });
  cancelDraft();
  history.replaceState(null, "", `#${encodeURIComponent(imageId)}`);
  const element = Object.assign(new Image(), { src: getImageUrl(imageId, "pixels"), alt: "" });
  /** @type {OpenImage} */
  const image = {
    id: imageId,
    element,
    width: 0,
    height: 0,
    labels: new Uint8Array(0),
    paintCount: 0,
    revision: 0,
    prediction: null,
    modelRevision: null,
  };
  try {
    const prefetch = sendRequest("POST", getImageUrl(imageId, "prefetch"));
    await Promise.all([prefetch, loadLabels(image), waitForPixels(element)]);
    if (requestIndex !== openCount) return;
    state.image = Object.assign(image, { width: element.naturalWidth, height: element.naturalHeight });
    fitImage();
  } catch (error) {
    if (requestIndex !== openCount) return;
    state.imageError = getErrorMessage(error);
  }
  requestRender();
  const poll = syncState();
  if (state.imageError) await poll; // lists the image if it is corrupt
  poll.then(() => (state.image === image ? preloadSuggestion() : undefined)).catch(() => {}); // only an optimisation
}

/** @param {HTMLImageElement} element */
async function waitForPixels(element) {
  const isLoaded = await new Promise((resolve) => {
    element.onload = () => resolve(true);
    element.onerror = () => resolve(false);
  });
  if (isLoaded) return;
  await sendRequest("GET", element.src); // throws the server's message, which an <img> does not expose
  throw new Error("The browser cannot display this image.");
}

/** @param {number} step */
export function getAdjacentId(step) {
  const ids = state.listedIds;
  let index = ids.indexOf(state.imageId ?? "");
  do index += step;
  while (state.images.get(ids[index])?.state === "corrupt");
  return ids.at(index < 0 ? ids.length : index);
}

/** @param {string[]} excludedIds */
async function fetchSuggestion(excludedIds) {
  const query = new URLSearchParams(excludedIds.map((id) => ["exclude", id]));
  /** @type {{ image_id: string | null }} */
  const { image_id: imageId } = await requestJson("GET", `api/suggestion?${query}`);
  return imageId;
}

/** The suggestion other than the open image, and if possible other than the skipped ones. */
async function findNextId() {
  const currentIds = state.imageId ? [state.imageId] : [];
  const imageId = await fetchSuggestion([...skippedIds, ...currentIds]);
  if (imageId || skippedIds.length === 0) return imageId;
  skippedIds = [];
  return fetchSuggestion(currentIds);
}

async function preloadSuggestion() {
  state.suggestedId = await findNextId();
  if (state.suggestedId) new Image().src = getImageUrl(state.suggestedId, "pixels");
  requestRender();
}

/**
 * Skips corrupt images.
 * @returns {Promise<boolean>} Whether an image was left to suggest.
 */
async function loadSuggested() {
  do {
    const imageId = await findNextId();
    if (!imageId) return false;
    if (state.imageId) skippedIds = [...skippedIds, state.imageId].slice(-MAX_SKIPPED_COUNT);
    await loadImage(imageId);
  } while (getCurrentInfo()?.state === "corrupt");
  return true;
}

/** False also if the last poll predates an edit. */
function isKnownComplete() {
  const info = getCurrentInfo();
  if (info?.state !== "complete" || state.pendingWriteCount > 0 || state.unsavedEdits.length > 0)
    return false;
  return info.revision >= (state.savedRevisions.get(info.id) ?? 0);
}

/** A key press is never deferred to a prediction that is not displayed yet. */
export function canAccept() {
  const { image } = state;
  const isQueued = state.unsavedEdits.some(
    ({ imageId, body }) => imageId === image?.id && body.kind === "accept",
  );
  if (!image || image === acceptingImage || isQueued || state.draft) return false;
  const isVisible = state.isOverlayVisible && state.isPredictionVisible;
  return getCurrentInfo()?.state === "complete" || (image.prediction !== null && isVisible);
}

/** Turns the displayed prediction into labels, and opens the next image once that is saved. */
export async function acceptPrediction() {
  const { image } = state;
  if (!image) return;
  acceptingImage = image;
  try {
    if (image.prediction && !isKnownComplete()) {
      if (!(await queueEdit(image, { kind: "accept", prediction_id: image.prediction.id }).isSaved)) return;
      if (state.pendingWriteCount > 0 || state.draft || state.stroke) return; // the user has continued editing
      const undoAccept = () => Promise.all([stepHistory("undo", image.id), openImage(image.id)]);
      showToast(`Accepted ${state.images.get(image.id)?.name}`, {
        action: { title: "Undo", run: undoAccept },
      });
    }
    const hasNext = await navigationQueue.run(() => state.image !== image || loadSuggested());
    if (!hasNext) showToast("No other image is left to label.");
  } finally {
    if (acceptingImage === image) acceptingImage = null;
  }
}

export async function toggleTestImage() {
  const info = getCurrentInfo();
  if (!info) return;
  const body = { is_test: !(pendingSplits.get(info.id) ?? info).is_test };
  pendingSplits.set(info.id, body);
  try {
    await queueWrite(() => sendRequest("PUT", getImageUrl(info.id, "split"), body));
    await syncState();
  } finally {
    if (pendingSplits.get(info.id) === body) pendingSplits.delete(info.id);
  }
}
