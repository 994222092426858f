// Loads the open image's labels and prediction.

/** @import { Edit, OpenImage } from "./types.js" */
import { fetchMask } from "./api.js";
import { fillRegion } from "./regions.js";
import { requestRender, state, UNDECIDED } from "./state.js";

/** @type {WeakMap<OpenImage, symbol>} */
const latestLabelsRequest = new WeakMap();

/**
 * Shows `edit` before the server has stored it.
 * @param {OpenImage} image
 * @param {Edit} edit
 */
export function drawEdit(image, { imageId, body }) {
  if (imageId !== image.id || body.kind !== "paint") return;
  fillRegion(image.labels, body.region, body.class_index ?? UNDECIDED);
  image.paintCount++;
}

/**
 * The response to an earlier call is ignored, because it may lack an edit that has been saved since.
 * @param {OpenImage} image
 */
export async function loadLabels(image) {
  const request = Symbol();
  latestLabelsRequest.set(image, request);
  const { mask, headers } = await fetchMask(image.id, "labels");
  if (latestLabelsRequest.get(image) !== request) return;
  image.labels = mask;
  image.revision = Number(headers.get("X-Revision"));
  image.paintCount++;
  for (const edit of state.unsavedEdits) drawEdit(image, edit);
  requestRender();
}

/**
 * @param {OpenImage} image
 * @param {number} modelRevision
 */
export async function loadPrediction(image, modelRevision) {
  const { mask, headers } = await fetchMask(image.id, "prediction");
  const id = headers.get("X-Prediction-Id");
  image.prediction = id ? { id, mask } : null;
  image.modelRevision = modelRevision;
  requestRender();
}
