// Draws what follows the pointer: the brush's outline, the stroke in progress, and the draft's points.

/** @import { Draft, Point } from "./types.js" */
import { formatColour, getContext, getElement } from "./dom.js";
import { addRenderer, state } from "./state.js";
import { toStagePoint, viewport } from "./viewport.js";

const canvas = getElement("#guides", HTMLCanvasElement);
const context = getContext(canvas);

export function initGuides() {
  addRenderer(drawGuides, () => [
    ...Object.values(viewport),
    state.image,
    state.tool,
    state.pointer,
    state.brushSize,
    state.stroke?.length,
    state.draft,
    state.draft?.points.length,
  ]);
}

/** @param {Point[]} points */
function tracePolyline(points) {
  context.beginPath();
  context.moveTo(...points[0]);
  for (const point of points) context.lineTo(...point);
}

/**
 * @param {Point} centre
 * @param {number} radius
 */
function traceCircle(centre, radius) {
  context.beginPath();
  context.arc(...centre, radius, 0, 2 * Math.PI);
}

/** A white line with a dark halo is visible on any image. */
function strokeWithHalo() {
  Object.assign(context, { strokeStyle: "#0009", lineWidth: 3.5 }).stroke();
  Object.assign(context, { strokeStyle: "#fff", lineWidth: 1.5 }).stroke();
}

/** @param {Draft} draft */
function drawDraft({ points }) {
  const positions = points.map(({ position }) => toStagePoint(position));
  const pointerPositions = state.pointer ? [state.pointer] : [];
  if (state.tool === "polygon") {
    tracePolyline([...positions, ...pointerPositions]);
    strokeWithHalo();
  }
  for (const [index, position] of positions.entries()) {
    traceCircle(position, state.tool === "select" ? 6 : 4);
    context.fillStyle = points[index].isNegative ? "#f0484f" : "#14b88a";
    context.fill();
    strokeWithHalo();
  }
}

function drawGuides() {
  const [width, height] = [viewport.width, viewport.height].map((side) =>
    Math.round(side * devicePixelRatio),
  );
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  context.reset();
  if (!state.image) return;
  Object.assign(context, { lineCap: "round", lineJoin: "round" }).scale(devicePixelRatio, devicePixelRatio);
  const diameter = state.brushSize * viewport.scale;
  if (state.stroke) {
    const colour =
      state.tool === "eraser" ? "#000000" : formatColour(state.classes[state.classIndex]?.colour);
    tracePolyline(state.stroke.map(toStagePoint));
    Object.assign(context, { strokeStyle: `${colour}a0`, lineWidth: diameter }).stroke();
  }
  if (state.draft) drawDraft(state.draft);
  if (state.pointer && (state.tool === "brush" || state.tool === "eraser")) {
    traceCircle(state.pointer, diameter / 2);
    strokeWithHalo();
  }
}
