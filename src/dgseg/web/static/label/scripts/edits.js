// The queue of unsaved edits, and undo and redo. An edit leaves the queue only when the server has it on disk.
// Input takes effect on the page at once, and its writes reach the server in the same order.

/** @import { Edit, EditBody, OpenImage, Region } from "./types.js" */
import { getErrorMessage, getImageUrl, RequestError, requestJson } from "./api.js";
import { readStoredEdits, removeStoredEdit, storeEdit } from "./edit_storage.js";
import { drawEdit, loadLabels } from "./layers.js";
import { isSaving, requestRender, state } from "./state.js";
import { syncState } from "./sync.js";
import { TaskQueue } from "./task_queue.js";
import { showToast } from "./toast.js";

const CONFLICT_STATUS = 409;

const writeQueue = new TaskQueue();
/** @type {WeakMap<Edit, Promise<void>>} Settles when the edit has its region, or has been removed. */
const pendingRegions = new WeakMap();
let lastEditTime = 0;

/** Queues the edits that an earlier page left unsaved. Those of an earlier server wait for the user. */
export function restoreEdits() {
  state.unsavedEdits = readStoredEdits().filter(({ imageId }) => state.images.has(imageId));
  if (state.unsavedEdits.every(({ serverId }) => serverId === state.serverId)) saveEdits();
  else state.saveError = "They were made before dgseg label was restarted.";
  window.addEventListener("beforeunload", (event) => {
    if (isSaving()) event.preventDefault();
  });
}

/**
 * @param {Region | Promise<Region>} region A promise reserves the edit's position in the queue, and must not reject.
 * @param {number | null} classIndex `null` erases.
 * @returns {boolean} Whether the edit was queued.
 */
export function paintRegion(region, classIndex) {
  if (classIndex !== null && state.classes.length < 2) {
    showToast("Add at least two classes first, such as an object and the background.");
    return false;
  }
  const isPending = region instanceof Promise;
  if (!state.image || (!isPending && region.length === 0)) return false;
  /** @type {EditBody} */
  const body = { kind: "paint", region: isPending ? [] : region, class_index: classIndex };
  const { edit } = queueEdit(state.image, body);
  if (isPending) {
    const completion = region.then((resolvedRegion) => {
      body.region = resolvedRegion;
      if (resolvedRegion.length === 0) removeEdit(edit);
      if (!state.unsavedEdits.includes(edit)) return;
      storeEdit(edit);
      for (const unsavedEdit of state.unsavedEdits) if (state.image) drawEdit(state.image, unsavedEdit);
    });
    pendingRegions.set(edit, completion.finally(requestRender));
  }
  return true;
}

/**
 * @param {OpenImage} image
 * @param {EditBody} body
 * @returns {{ edit: Edit, isSaved: Promise<boolean> }}
 */
export function queueEdit(image, body) {
  lastEditTime = Math.max(Date.now(), lastEditTime + 1);
  const edit = {
    id: `${lastEditTime}-${crypto.randomUUID()}`,
    serverId: state.serverId,
    imageId: image.id,
    body,
  };
  state.unsavedEdits.push(edit);
  if (body.kind !== "paint" || body.region.length > 0) storeEdit(edit);
  drawEdit(image, edit);
  return { edit, isSaved: queueWrite(() => sendEditsThrough(edit)) };
}

/** Sends the queue, also after a failure. */
export function saveEdits() {
  state.saveError = null;
  const lastEdit = state.unsavedEdits.at(-1);
  return queueWrite(() => sendEditsThrough(lastEdit));
}

/** @param {Edit[]} edits */
export async function discardEdits(edits) {
  for (const edit of edits) removeEdit(edit);
  if (state.unsavedEdits.length === 0) state.saveError = null;
  requestRender();
  if (state.image) await loadLabels(state.image);
}

/**
 * Does nothing if the history has no such step. Only the server knows that, since the polled counts lag.
 * @param {"undo" | "redo"} direction
 */
export function stepHistory(direction, imageId = state.imageId) {
  if (!imageId) return;
  const { image } = state;
  const earlierEdits = state.unsavedEdits.filter((edit) => edit.imageId === imageId);
  return queueWrite(async () => {
    const failedEdit = earlierEdits.findLast((edit) => state.unsavedEdits.includes(edit));
    if (failedEdit) return direction === "undo" ? discardEdits([failedEdit]) : undefined;
    const displayedRevision = (image?.id === imageId ? image : state.images.get(imageId))?.revision ?? 0;
    const revision = Math.max(displayedRevision, state.savedRevisions.get(imageId) ?? 0);
    try {
      await postRevision(imageId, `history/${direction}`, { revision });
    } finally {
      reloadLabels(imageId);
      syncState();
    }
  });
}

/**
 * Runs `write` after all earlier writes. The page shows "Saving…" until it has settled.
 * @template T
 * @param {() => Promise<T>} write
 */
export function queueWrite(write) {
  state.pendingWriteCount++;
  requestRender();
  return writeQueue.run(write).finally(() => {
    state.pendingWriteCount--;
    requestRender();
  });
}

/**
 * Sends a request that changes the image's labels, and records their new revision.
 * @param {string} imageId
 * @param {string} resource
 * @param {object} body
 */
async function postRevision(imageId, resource, body) {
  /** @type {{ revision: number }} */
  const { revision } = await requestJson("POST", getImageUrl(imageId, resource), body);
  state.savedRevisions.set(imageId, revision);
}

/** @param {string} imageId */
function reloadLabels(imageId) {
  if (state.image?.id === imageId) loadLabels(state.image).catch(() => {}); // the next poll retries
}

/** @param {Edit} edit */
function removeEdit(edit) {
  state.unsavedEdits = state.unsavedEdits.filter((other) => other !== edit);
  removeStoredEdit(edit);
}

/**
 * Sends the queue up to and including `lastEdit`, and stops at a failure.
 * @param {Edit | undefined} lastEdit
 */
async function sendEditsThrough(lastEdit) {
  let isSaved = false;
  while (lastEdit && state.unsavedEdits.includes(lastEdit) && !state.saveError) {
    const [edit] = state.unsavedEdits;
    await pendingRegions.get(edit);
    isSaved = state.unsavedEdits.includes(edit) && (await sendEdit(edit));
    requestRender();
    syncState();
  }
  return isSaved;
}

/** @param {Edit} edit */
async function sendEdit(edit) {
  try {
    await postRevision(edit.imageId, "edits", { id: edit.id, ...edit.body });
    removeEdit(edit);
    reloadLabels(edit.imageId);
    return true;
  } catch (error) {
    if (error instanceof RequestError && error.status === CONFLICT_STATUS) {
      removeEdit(edit); // an expired prediction: a retry cannot succeed
      if (state.image) state.image.modelRevision = null;
      showToast(error.message, { isError: true });
    } else state.saveError = getErrorMessage(error);
    return false;
  }
}
