// Draws the labels, the prediction and the previewed region. The masks are sampled at the screen's
// resolution, so the cost does not depend on the image's size, and outlines are sharp at any zoom.

/** @import { OpenImage, Region } from "./types.js" */
import { getContext, getElement } from "./dom.js";
import { getPreviewRegion } from "./draft.js";
import { fillRegion } from "./regions.js";
import { addRenderer, state, UNDECIDED } from "./state.js";
import { viewport } from "./viewport.js";

// A screen pixel's code is a label value, PREDICTED plus a class index, or PREVIEWED.
const PREDICTED = 256;
const PREVIEWED = 512;
const MAX_CANVAS_PIXELS = 2_500_000;

const canvas = getElement("#overlay", HTMLCanvasElement);
let previewMask = new Uint8Array(0);
/** @type {Region | null} */
let previewedRegion = null;
let codes = new Uint16Array(0);
let frame = new ImageData(1, 1);

export function initOverlay() {
  addRenderer(drawOverlay, () => [
    ...Object.values(viewport),
    state.image,
    state.image?.paintCount,
    state.image?.prediction,
    getPreviewRegion(),
    getPreviewRegion() && state.classIndex,
    state.classes.map(({ colour }) => colour).join(),
    state.opacity,
    state.isOverlayVisible,
    state.isPredictionVisible,
  ]);
}

/** Lookup tables from a code to an RGBA pixel: inside a region, on a stripe, and on a boundary. */
function buildPalettes() {
  const [fill, stripe, boundary] = [0, 1, 2].map(() => new Uint8ClampedArray(4 * (PREVIEWED + 1)));
  const alpha = 255 * state.opacity;
  for (const [index, { colour }] of state.classes.entries()) {
    const lightColour = colour.map((channel) => 0.6 * channel + 102);
    fill.set([...colour, alpha], 4 * index);
    stripe.set([...colour, alpha], 4 * index);
    boundary.set([...lightColour, 2 * alpha], 4 * index);
    fill.set([...colour, 0.45 * alpha], 4 * (PREDICTED + index));
    stripe.set([...colour, 1.1 * alpha], 4 * (PREDICTED + index));
    boundary.set([...colour, 1.3 * alpha], 4 * (PREDICTED + index));
  }
  const previewColour = state.classes[state.classIndex]?.colour ?? [255, 255, 255];
  for (const palette of [fill, stripe]) palette.set([...previewColour, 160], 4 * PREVIEWED);
  boundary.set([255, 255, 255, 255], 4 * PREVIEWED);
  return [fill, stripe, boundary].map((palette) => new Uint32Array(palette.buffer));
}

/** @param {number} pixelCount */
function updatePreviewMask(pixelCount) {
  if (previewMask.length !== pixelCount) previewMask = new Uint8Array(pixelCount);
  else if (previewedRegion) fillRegion(previewMask, previewedRegion, 0);
  previewedRegion = getPreviewRegion();
  if (previewedRegion) fillRegion(previewMask, previewedRegion, 1);
}

/**
 * Fills `codes`.
 * @param {OpenImage} image
 * @param {number} pixelRatio Canvas pixels for each CSS pixel.
 */
function sampleCodes(image, pixelRatio) {
  const { width, height } = frame;
  const { left, top, scale } = viewport;
  const labels = state.isOverlayVisible ? image.labels : null;
  const prediction = state.isOverlayVisible && state.isPredictionVisible ? image.prediction?.mask : null;
  const [output, preview, imageWidth] = [codes.fill(UNDECIDED), previewMask, image.width];
  const columns = new Int32Array(width).map((_, x) => Math.floor(((x + 0.5) / pixelRatio - left) / scale));
  for (let y = 0; y < height; y++) {
    const row = Math.floor(((y + 0.5) / pixelRatio - top) / scale);
    if (row < 0 || row >= image.height) continue;
    for (let x = 0; x < width; x++) {
      if (columns[x] < 0 || columns[x] >= imageWidth) continue;
      const index = row * imageWidth + columns[x];
      let code = labels ? labels[index] : UNDECIDED;
      if (preview[index]) code = PREVIEWED;
      else if (code === UNDECIDED && prediction) code = PREDICTED + prediction[index];
      output[y * width + x] = code;
    }
  }
}

/** Fills `frame` from `codes`. Predictions get diagonal stripes. */
function colourCodes() {
  const { width, height } = frame;
  const [fill, stripe, boundary] = buildPalettes();
  const [input, pixels] = [codes, new Uint32Array(frame.data.buffer)];
  for (let y = 0; y < height; y++) {
    const [up, down] = [y > 0 ? width : 0, y < height - 1 ? width : 0];
    for (let x = 0, index = y * width; x < width; x++, index++) {
      const code = input[index];
      const isBoundary =
        code !== input[index - up] ||
        code !== input[index + down] ||
        (x > 0 && code !== input[index - 1]) ||
        (x < width - 1 && code !== input[index + 1]);
      pixels[index] = (isBoundary ? boundary : (x + y) % 12 < 3 ? stripe : fill)[code];
    }
  }
}

function drawOverlay() {
  const { image } = state;
  canvas.hidden = !image;
  if (!image) return;
  const pixelRatio = Math.min(
    devicePixelRatio,
    Math.sqrt(MAX_CANVAS_PIXELS / viewport.width / viewport.height),
  );
  const [width, height] = [viewport.width, viewport.height].map((side) =>
    Math.max(1, Math.round(side * pixelRatio)),
  );
  if (frame.width !== width || frame.height !== height) {
    Object.assign(canvas, { width, height });
    frame = new ImageData(width, height);
    codes = new Uint16Array(width * height);
  }
  updatePreviewMask(image.labels.length);
  sampleCodes(image, pixelRatio);
  colourCodes();
  getContext(canvas).putImageData(frame, 0, 0);
}
