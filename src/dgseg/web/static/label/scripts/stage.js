// Positions the image, and turns mouse, pen and touch input on it into clicks, strokes, pans and zooms.

/** @import { Point } from "./types.js" */
import { getElement, setText } from "./dom.js";
import { addPoint, applyDraft } from "./draft.js";
import { paintRegion } from "./edits.js";
import { rasteriseStroke } from "./regions.js";
import { addRenderer, requestRender, state } from "./state.js";
import { reportErrors } from "./toast.js";
import { fitImage, panBy, toImagePoint, toStagePoint, viewport, zoomBy } from "./viewport.js";

const CLICK_TOLERANCE_PIXELS = 7;
const PIXELATED_MIN_SCALE = 4;
const [MIDDLE_BUTTON, RIGHT_BUTTON, PEN_ERASER_BUTTON] = [1, 2, 5];

const stage = getElement("#stage");
const photo = getElement("#photo");
/** @type {Map<number, Point>} The position of each pressed pointer. */
const pointers = new Map();
/** @type {{ kind: "click" | "paint" | "pan", start: Point, pointerType: string, isErasing: boolean } | null} */
let gesture = null;
let isSpacePressed = false;

export function initStage() {
  new ResizeObserver(([{ contentRect }]) => {
    Object.assign(viewport, { width: contentRect.width, height: contentRect.height });
    if (viewport.isFitted) fitImage();
    requestRender();
  }).observe(stage);
  stage.addEventListener("pointerdown", startGesture);
  stage.addEventListener("pointermove", continueGesture);
  stage.addEventListener("pointerup", endGesture);
  stage.addEventListener("pointercancel", endGesture);
  stage.addEventListener("pointerleave", () => {
    state.pointer = null;
    requestRender();
  });
  stage.addEventListener("contextmenu", (event) => event.preventDefault());
  stage.addEventListener("wheel", zoomWithWheel, { passive: false });
  for (const type of ["keydown", "keyup", "blur"]) window.addEventListener(type, trackSpaceKey);
  addRenderer(renderStage);
}

function renderStage() {
  const element = state.image?.element;
  if (photo.firstChild !== (element ?? null)) photo.replaceChildren(...(element ? [element] : []));
  photo.style.transform = `translate(${viewport.left}px, ${viewport.top}px) scale(${viewport.scale})`;
  photo.classList.toggle("magnified", viewport.scale >= PIXELATED_MIN_SCALE);
  stage.classList.toggle("pannable", state.tool === "pan" || isSpacePressed || gesture?.kind === "pan");
  setText("#stage-message", state.image ? null : (state.imageError ?? "Loading…"));
}

/** @param {Event} event */
function trackSpaceKey(event) {
  if (event instanceof KeyboardEvent && event.key !== " ") return;
  isSpacePressed = event.type === "keydown" && event.target === document.body;
  if (isSpacePressed) event.preventDefault();
  requestRender();
}

/**
 * @param {MouseEvent} event
 * @returns {Point}
 */
function getStagePoint(event) {
  const { left, top } = stage.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

/**
 * @param {Point} first
 * @param {Point} second
 */
function computeDistance(first, second) {
  return Math.hypot(first[0] - second[0], first[1] - second[1]);
}

/** @param {WheelEvent} event */
function zoomWithWheel(event) {
  event.preventDefault();
  const pixels = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? event.deltaY : 30 * event.deltaY;
  const rate = event.ctrlKey ? 0.01 : 0.002; // a touchpad's pinch sets ctrlKey, and has small deltas
  zoomBy(Math.exp(Math.max(-0.3, Math.min(0.3, -pixels * rate))), getStagePoint(event));
}

/** @param {PointerEvent} event */
function startGesture(event) {
  const { pointerType, button } = event;
  if (!state.image || (gesture?.pointerType === "pen" && pointerType === "touch")) return; // a resting palm
  if (pointerType !== "touch") pointers.clear();
  const start = getStagePoint(event);
  stage.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, start);
  const isErasing = state.tool === "eraser" || button === PEN_ERASER_BUTTON;
  const isPainting = isErasing || state.tool === "brush";
  const isPanning =
    pointers.size > 1 ||
    state.tool === "pan" ||
    isSpacePressed ||
    button === MIDDLE_BUTTON ||
    (isPainting && button === RIGHT_BUTTON);
  gesture = { kind: isPanning ? "pan" : isPainting ? "paint" : "click", start, pointerType, isErasing };
  state.stroke = gesture.kind === "paint" ? [toImagePoint(start)] : null;
  requestRender();
}

/** @param {PointerEvent} event */
function continueGesture(event) {
  const position = getStagePoint(event);
  const previous = pointers.get(event.pointerId);
  state.pointer = position;
  requestRender();
  if (!gesture || !previous) return;
  if (gesture.kind === "click") {
    if (computeDistance(position, gesture.start) <= CLICK_TOLERANCE_PIXELS) return;
    gesture.kind = "pan";
  }
  pointers.set(event.pointerId, position);
  if (gesture.kind === "paint") {
    for (const sample of [...event.getCoalescedEvents(), event])
      state.stroke?.push(toImagePoint(getStagePoint(sample)));
    return;
  }
  // In a pinch, the midpoint of the two pointers moves half as far as one of them.
  const other = [...pointers.values()].find((point) => point !== position);
  const weight = other ? 0.5 : 1;
  panBy(weight * (position[0] - previous[0]), weight * (position[1] - previous[1]));
  if (other) {
    const factor = computeDistance(position, other) / Math.max(1, computeDistance(previous, other));
    zoomBy(factor, [(position[0] + other[0]) / 2, (position[1] + other[1]) / 2]);
  }
}

/** @param {PointerEvent} event */
function endGesture(event) {
  if (!pointers.delete(event.pointerId) || pointers.size > 0 || !gesture) return;
  const { kind, start, isErasing } = gesture;
  const { image, stroke } = state;
  gesture = null;
  state.stroke = null;
  requestRender();
  if (!image || event.type === "pointercancel") return;
  if (stroke)
    paintRegion(rasteriseStroke(stroke, state.brushSize, image), isErasing ? null : state.classIndex);
  else if (kind === "click") reportErrors(() => handleClick(start, event));
}

/**
 * @param {Point} position
 * @param {PointerEvent} event
 */
function handleClick(position, event) {
  const points = state.draft?.points ?? [];
  const isClosingPolygon =
    state.tool === "polygon" &&
    points.length > 2 &&
    computeDistance(position, toStagePoint(points[0].position)) <= CLICK_TOLERANCE_PIXELS;
  if (isClosingPolygon) return applyDraft();
  const isNegative = state.isExcluding || event.button === RIGHT_BUTTON || event.shiftKey || event.altKey;
  return addPoint(toImagePoint(position), state.tool === "select" && isNegative);
}
