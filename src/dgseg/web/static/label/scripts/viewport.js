// Zoom and pan: stage coordinates = image coordinates × scale + (left, top), in CSS pixels.

/** @import { Point } from "./types.js" */
import { requestRender, state } from "./state.js";

const FIT_MARGIN_PIXELS = 14;
const MAX_SCALE = 48;
const MIN_VISIBLE_PIXELS = 60;

export const viewport = { width: 1, height: 1, scale: 1, left: 0, top: 0, isFitted: true };

function computeFitScale() {
  const { width, height } = state.image ?? viewport;
  const margin = 2 * FIT_MARGIN_PIXELS;
  return Math.max(1e-3, Math.min((viewport.width - margin) / width, (viewport.height - margin) / height));
}

export function fitImage() {
  if (!state.image) return;
  viewport.scale = computeFitScale();
  viewport.left = (viewport.width - state.image.width * viewport.scale) / 2;
  viewport.top = (viewport.height - state.image.height * viewport.scale) / 2;
  viewport.isFitted = true;
  requestRender();
}

/**
 * Keeps a part of the image on the stage.
 * @param {number} deltaX
 * @param {number} deltaY
 */
export function panBy(deltaX, deltaY) {
  if (!state.image) return;
  const { width, height, scale, left, top } = viewport;
  const margin = MIN_VISIBLE_PIXELS;
  viewport.left = Math.min(width - margin, Math.max(margin - state.image.width * scale, left + deltaX));
  viewport.top = Math.min(height - margin, Math.max(margin - state.image.height * scale, top + deltaY));
  viewport.isFitted = false;
  requestRender();
}

/**
 * @param {number} factor
 * @param {Point} [centre] The stage point that stays fixed.
 */
export function zoomBy(factor, [x, y] = [viewport.width / 2, viewport.height / 2]) {
  const scale = Math.min(MAX_SCALE, Math.max(Math.min(1, computeFitScale() / 2), viewport.scale * factor));
  const shift = 1 - scale / viewport.scale;
  viewport.scale = scale;
  panBy((x - viewport.left) * shift, (y - viewport.top) * shift);
}

/**
 * @param {Point} stagePoint
 * @returns {Point}
 */
export function toImagePoint([x, y]) {
  return [(x - viewport.left) / viewport.scale, (y - viewport.top) / viewport.scale];
}

/**
 * @param {Point} imagePoint
 * @returns {Point}
 */
export function toStagePoint([x, y]) {
  return [x * viewport.scale + viewport.left, y * viewport.scale + viewport.top];
}
