// The bar below the image: what to do next, the proposals, and the buttons that apply or cancel one.

/** @import { Draft, Region, Tool } from "../types.js" */
import { createElement, formatColour, getContext, getElement, setText } from "../dom.js";
import { isSamAvailable } from "../draft.js";
import { iterateRuns } from "../regions.js";
import { addRenderer, getCurrentInfo, requestRender, state } from "../state.js";

const [SILHOUETTE_WIDTH, SILHOUETTE_HEIGHT] = [88, 56];

/** @type {Record<Exclude<Tool, "select">, string>} */
const HINT_BY_TOOL = {
  brush: "Drag to paint with the chosen class. [ and ] change the size.",
  eraser: "Drag to remove labels. The prediction shows again where you erase.",
  polygon: "Click each corner. Then click the first one again, or press Enter.",
  line: "Click two or more points on a crack, vessel or wire. The stroke follows it between them.",
  pan: "Drag to move the image. Scroll or pinch to zoom.",
};

export function initActionBar() {
  addRenderer(renderProposals, () => [state.draft?.proposals, state.draft?.proposalIndex]);
  addRenderer(() => {
    const activeClass = state.classes.at(state.classIndex);
    setText("#hint", getHint());
    getElement("#draft-actions").hidden = !state.draft;
    setText("#apply-text", activeClass ? `Label as ${activeClass.name}` : "Apply");
    getElement("#apply-swatch").style.background = formatColour(activeClass?.colour);
  });
}

function getHint() {
  const info = getCurrentInfo();
  if (info?.state === "corrupt")
    return "This image cannot be read, and is skipped. Press N for the next one.";
  if (!state.image) return " ";
  if (state.classes.length < 2) return "Add the classes that you want to tell apart, the background too.";
  if (state.tool !== "select") return HINT_BY_TOOL[state.tool];
  if (state.draft) return getDraftHint(state.draft);
  if (info?.state === "complete")
    return "This image is complete. Click to correct it, or press N for the next one.";
  if (info?.is_test)
    return "This is a test image. Check it closely: a mistake that you accept distorts the score.";
  if (state.image.prediction)
    return "Stripes are predictions. Click what is wrong, and press A when the rest is right.";
  if (!isSamAvailable())
    return "Smart select is unavailable. Paint two classes with the brush (B) to get a prediction.";
  return "Click an object to outline it. The model starts to predict when two classes have labels.";
}

/** @param {Draft} draft */
function getDraftHint({ proposals, pendingRequest, isWaitingForSam }) {
  if (isWaitingForSam && isSamAvailable())
    return "Smart select is preparing this image. The other tools work meanwhile.";
  if (proposals.length > 0) return "Right-click to exclude a part. A class’s number applies it.";
  return pendingRequest
    ? "Finding the outline…"
    : "There is no region here. Use the brush (B) or a polygon (P).";
}

function renderProposals() {
  const { draft, image } = state;
  const container = getElement("#proposals");
  container.replaceChildren();
  if (!draft || !image || state.tool !== "select") return;
  for (const [index, { source, region }] of draft.proposals.entries()) {
    const title = source === "sam" ? `SAM ${index + 1}` : "Model";
    const button = createElement("button", drawSilhouette(region, image.width), title);
    button.title = "Preview this proposal (Tab)";
    button.ariaPressed = String(index === draft.proposalIndex);
    button.addEventListener("click", () => {
      draft.proposalIndex = index;
      requestRender();
    });
    container.append(button);
  }
}

/**
 * Draws `region`, scaled to its bounding box.
 * @param {Region} region
 * @param {number} imageWidth
 */
function drawSilhouette(region, imageWidth) {
  const rows = [...iterateRuns(region)].map(([start, end]) => ({
    x: start % imageWidth,
    y: Math.floor(start / imageWidth),
    length: end - start,
  }));
  const left = rows.reduce((minimum, { x }) => Math.min(minimum, x), imageWidth);
  const width = rows.reduce((maximum, { x, length }) => Math.max(maximum, x + length), 0) - left;
  const height = rows[rows.length - 1].y + 1 - rows[0].y;
  const scale = Math.min(SILHOUETTE_WIDTH / width, SILHOUETTE_HEIGHT / height);
  const canvas = Object.assign(createElement("canvas"), {
    width: SILHOUETTE_WIDTH,
    height: SILHOUETTE_HEIGHT,
  });
  const context = getContext(canvas);
  context.setTransform(
    scale,
    0,
    0,
    scale,
    (canvas.width - width * scale) / 2,
    (canvas.height - height * scale) / 2,
  );
  context.fillStyle = "#d5d9e6";
  for (const { x, y, length } of rows) context.fillRect(x - left, y - rows[0].y, length, 1 + 1 / scale);
  return canvas;
}
