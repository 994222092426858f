// Every action of the page, with its keys. Buttons refer to a command through `data-command`.

/** @import { Command, Tool } from "./types.js" */
import { getElement } from "./dom.js";
import {
  applyDraft,
  cancelDraft,
  cycleProposals,
  getPreviewRegion,
  refreshDraft,
  removeLastPoint,
} from "./draft.js";
import { discardEdits, saveEdits, stepHistory } from "./edits.js";
import {
  acceptPrediction,
  canAccept,
  getAdjacentId,
  openAdjacent,
  openSuggested,
  toggleTestImage,
} from "./navigation.js";
import { chooseColour, startRenaming } from "./panels/class_list.js";
import { cycleFilter } from "./panels/image_list.js";
import { getCurrentInfo, state } from "./state.js";
import { showToast } from "./toast.js";
import { fitImage, panBy, zoomBy } from "./viewport.js";

const MAX_BRUSH_SIZE = 512;
const PAN_STEP_PIXELS = 120;

/** @type {Record<Tool, string>} */
export const TOOL_TITLES = {
  select: "Smart select",
  brush: "Brush",
  eraser: "Eraser",
  polygon: "Polygon",
  line: "Follow a line",
  pan: "Pan",
};

/** @param {number} size */
export function setBrushSize(size) {
  state.brushSize = Math.max(1, Math.min(MAX_BRUSH_SIZE, Math.round(size)));
  return state.tool === "line" && refreshDraft();
}

/**
 * @param {Tool} tool
 * @param {string} key
 * @returns {Command}
 */
function createToolCommand(tool, key) {
  const run = () => {
    if (state.tool !== tool) cancelDraft();
    Object.assign(state, { tool, stroke: null });
  };
  return { title: TOOL_TITLES[tool], keys: [key], run, isActive: () => state.tool === tool };
}

/**
 * @param {string} title
 * @param {string} key
 * @param {"isOverlayVisible" | "isPredictionVisible" | "isAutoWidth" | "isExcluding"} field
 * @returns {Command}
 */
function createToggleCommand(title, key, field) {
  const run = () => {
    state[field] = !state[field];
    return field === "isAutoWidth" && state.tool === "line" && refreshDraft();
  };
  return { title, keys: [key], run, isActive: () => state[field] };
}

/**
 * @param {string} title
 * @param {string} key
 * @param {number} step
 * @returns {Command}
 */
function createStepCommand(title, key, step) {
  return {
    title,
    keys: [key],
    run: () => openAdjacent(step),
    isDimmed: () => getAdjacentId(step) === undefined,
  };
}

/** @param {number} step */
function stepClass(step) {
  const count = state.classes.length;
  if (count) state.classIndex = (state.classIndex + step + count) % count;
}

/** @param {number} step */
function stepOpacity(step) {
  state.opacity = Math.max(0.1, Math.min(1, state.opacity + step));
  state.isOverlayVisible = true;
}

/** @param {string} selector */
function showDialog(selector) {
  getElement(selector, HTMLDialogElement).showModal();
}

const hasDraft = () => state.draft !== null;
const hasClasses = () => state.classes.length > 0;
const hasSaveError = () => state.saveError !== null;
const hasAlternatives = () =>
  Boolean(state.draft?.pendingRequest) || (state.draft?.proposals.length ?? 0) > 1;
const hasUnsavedEdits = () => state.unsavedEdits.some(({ imageId }) => imageId === state.imageId);

/** @type {Record<string, Record<string, Command>>} By the heading in the help dialog, and by name. */
export const COMMAND_GROUPS = {
  Tools: {
    useSelect: createToolCommand("select", "s"),
    useBrush: createToolCommand("brush", "b"),
    useEraser: createToolCommand("eraser", "e"),
    usePolygon: createToolCommand("polygon", "p"),
    useLine: createToolCommand("line", "l"),
    usePan: createToolCommand("pan", "h"),
    shrinkBrush: {
      title: "Smaller brush",
      keys: ["["],
      run: () => setBrushSize(state.brushSize / 1.25 - 0.5),
    },
    growBrush: { title: "Larger brush", keys: ["]"], run: () => setBrushSize(state.brushSize * 1.25 + 0.5) },
    toggleAutoWidth: createToggleCommand("Measure a line’s width", "w", "isAutoWidth"),
  },
  Editing: {
    applyDraft: {
      title: "Apply the preview",
      keys: ["enter"],
      run: applyDraft,
      isEnabled: () => Boolean(getPreviewRegion() ?? state.draft?.pendingRequest),
    },
    cancelDraft: { title: "Cancel the preview", keys: ["escape"], run: cancelDraft, isEnabled: hasDraft },
    nextProposal: {
      title: "Next proposal",
      keys: ["tab"],
      run: () => cycleProposals(1),
      isEnabled: hasAlternatives,
    },
    previousProposal: {
      title: "Previous proposal",
      keys: ["shift+tab"],
      run: () => cycleProposals(-1),
      isEnabled: hasAlternatives,
    },
    includePoints: {
      title: "Clicks include",
      keys: [],
      run: () => Object.assign(state, { isExcluding: false }),
      isActive: () => !state.isExcluding,
    },
    excludePoints: { ...createToggleCommand("Clicks exclude", "x", "isExcluding"), isEnabled: hasDraft },
    removePoint: {
      title: "Remove the last click",
      keys: ["backspace"],
      run: removeLastPoint,
      isEnabled: hasDraft,
    },
    undo: {
      title: "Undo",
      keys: ["mod+z"],
      run: () => (hasDraft() ? removeLastPoint() : stepHistory("undo")),
      isDimmed: () => !hasDraft() && !hasUnsavedEdits() && !state.status?.undo_count,
    },
    redo: {
      title: "Redo",
      keys: ["mod+shift+z", "mod+y"],
      run: () => stepHistory("redo"),
      isDimmed: () => !state.status?.redo_count,
    },
    retrySave: { title: "Retry a failed save", keys: ["mod+s"], run: saveEdits },
    discardEdits: {
      title: "Discard the unsaved edits",
      keys: [],
      run: () => confirm("Discard the unsaved edits?") && discardEdits(state.unsavedEdits),
      isEnabled: hasSaveError,
    },
  },
  Classes: {
    previousClass: { title: "Previous class", keys: ["arrowup"], run: () => stepClass(-1) },
    nextClass: { title: "Next class", keys: ["arrowdown"], run: () => stepClass(1) },
    addClass: { title: "Add a class", keys: ["c"], run: () => getElement("#class-name").focus() },
    renameClass: {
      title: "Rename",
      keys: ["r"],
      run: () => startRenaming(state.classIndex),
      isEnabled: hasClasses,
    },
    recolourClass: {
      title: "Recolour",
      keys: ["k"],
      run: () => chooseColour(state.classIndex),
      isEnabled: hasClasses,
    },
  },
  Images: {
    accept: { title: "Accept the prediction", keys: ["a"], run: acceptPrediction, isEnabled: canAccept },
    openSuggested: {
      title: "Open the suggested image",
      keys: ["n"],
      run: async () => (await openSuggested()) || showToast("No other image is left to label."),
    },
    openPrevious: createStepCommand("Previous image", "arrowleft", -1),
    openNext: createStepCommand("Next image", "arrowright", 1),
    toggleTest: {
      title: "Set aside for testing",
      keys: ["t"],
      run: toggleTestImage,
      isEnabled: () => state.imageId !== null && state.imageError === null,
      isActive: () => Boolean(getCurrentInfo()?.is_test),
    },
    cycleFilter: { title: "Filter the list", keys: ["i"], run: cycleFilter },
    toggleImageList: {
      title: "Show the images",
      keys: [],
      run: () => getElement("#image-panel").classList.toggle("open"),
    },
    showTraining: { title: "Train a model", keys: ["g"], run: () => showDialog("#training-dialog") },
  },
  View: {
    zoomIn: { title: "Zoom in", keys: ["+", "="], run: () => zoomBy(1.4) },
    zoomOut: { title: "Zoom out", keys: ["-"], run: () => zoomBy(1 / 1.4) },
    fitImage: { title: "Fit the image", keys: ["f"], run: fitImage },
    panLeft: { title: "Pan left", keys: ["shift+arrowleft"], run: () => panBy(PAN_STEP_PIXELS, 0) },
    panRight: { title: "Pan right", keys: ["shift+arrowright"], run: () => panBy(-PAN_STEP_PIXELS, 0) },
    panUp: { title: "Pan up", keys: ["shift+arrowup"], run: () => panBy(0, PAN_STEP_PIXELS) },
    panDown: { title: "Pan down", keys: ["shift+arrowdown"], run: () => panBy(0, -PAN_STEP_PIXELS) },
    toggleOverlay: createToggleCommand("Show the overlay", "v", "isOverlayVisible"),
    togglePrediction: createToggleCommand("Show the prediction", "m", "isPredictionVisible"),
    lowerOpacity: { title: "Lower opacity", keys: [","], run: () => stepOpacity(-0.1) },
    raiseOpacity: { title: "Higher opacity", keys: ["."], run: () => stepOpacity(0.1) },
    showHelp: { title: "Keys and gestures", keys: ["?"], run: () => showDialog("#help-dialog") },
  },
};
