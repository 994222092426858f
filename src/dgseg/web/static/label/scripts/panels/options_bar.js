// The active tool's options, the overlay's opacity, and the zoom.

import { setBrushSize, TOOL_TITLES } from "../commands.js";
import { getElement, setText } from "../dom.js";
import { addRenderer, requestRender, state } from "../state.js";
import { reportErrors } from "../toast.js";
import { viewport } from "../viewport.js";

const sizeSlider = getElement("#brush-size", HTMLInputElement); // log2 of the size
const opacitySlider = getElement("#opacity", HTMLInputElement);

export function initOptionsBar() {
  sizeSlider.addEventListener("input", () => {
    reportErrors(() => setBrushSize(2 ** sizeSlider.valueAsNumber));
    requestRender();
  });
  opacitySlider.addEventListener("input", () => {
    Object.assign(state, { opacity: opacitySlider.valueAsNumber, isOverlayVisible: true });
    requestRender();
  });
  addRenderer(renderOptions, () => [
    state.tool,
    state.brushSize,
    state.isAutoWidth,
    state.opacity,
    viewport.scale,
  ]);
}

function renderOptions() {
  const { tool } = state;
  setText("#tool-name", TOOL_TITLES[tool]);
  getElement("#point-modes").hidden = tool !== "select";
  getElement("#auto-width").hidden = tool !== "line";
  getElement("#brush-options").hidden =
    tool === "line" ? state.isAutoWidth : tool !== "brush" && tool !== "eraser";
  sizeSlider.valueAsNumber = Math.log2(state.brushSize);
  setText("#brush-size-text", `${state.brushSize} px`);
  opacitySlider.valueAsNumber = state.opacity;
  setText("#zoom", `${Math.round(100 * viewport.scale)}%`);
}
