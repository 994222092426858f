// The page's state. Code changes it and calls `requestRender`; each panel then renders itself from it.

/** @import { Draft, Edit, ImageInfo, ModelSummary, OpenImage, Point, Status, Tool } from "./types.js" */

/** The label value of a pixel that has no class. */
export const UNDECIDED = 255;

export const state = {
  projectId: "",
  serverId: "",
  /** @type {Map<string, ImageInfo>} */
  images: new Map(),
  /** @type {string[]} The images that pass the list's filter. */
  listedIds: [],
  /** The position in the server's change log up to which `images` is current. */
  cursor: 0,
  /** @type {Status | null} */
  status: null,
  /** @type {Status["classes"]} */
  classes: [],
  /** @type {Map<number, string>} By index, the names of the added classes that no poll has listed yet. */
  newClassNames: new Map(),
  /** @type {ModelSummary | null} */
  model: null,
  /** @type {string | null} */
  connectionError: null,

  /** @type {string | null} Set as soon as the image starts to load. */
  imageId: null,
  /** @type {OpenImage | null} */
  image: null,
  /** @type {string | null} */
  imageError: null,
  /** @type {string | null} */
  suggestedId: null,

  /** @type {Edit[]} */
  unsavedEdits: [],
  /** @type {string | null} */
  saveError: null,
  /** The number of writes that are queued or in flight: edits, undo and redo, and changes of a class or split. */
  pendingWriteCount: 0,
  /** @type {Map<string, number>} By image, the revision after this tab's last write. Polls may lag behind it. */
  savedRevisions: new Map(),

  /** @type {Tool} */
  tool: "select",
  classIndex: 0,
  /** The diameter in image pixels. */
  brushSize: 16,
  isAutoWidth: true,
  isExcluding: false,
  /** @type {Draft | null} */
  draft: null,
  /** @type {Point[] | null} The brush stroke in progress, in image coordinates. */
  stroke: null,
  /** @type {Point | null} In stage coordinates. */
  pointer: null,

  opacity: 0.55,
  isOverlayVisible: true,
  isPredictionVisible: true,
};

export function getCurrentInfo() {
  return state.images.get(state.imageId ?? "");
}

export function isSaving() {
  return state.unsavedEdits.length > 0 || state.pendingWriteCount > 0;
}

/** Sets `state.classes` to the server's classes, followed by the new ones. */
export function updateClasses() {
  state.classes = [...(state.status?.classes ?? [])];
  for (const [index, name] of state.newClassNames) {
    if (index >= state.classes.length) state.classes.push({ name, colour: [255, 255, 255], pixel_count: 0 });
  }
}

/** @param {ImageInfo} info */
export function hasLabels(info) {
  return info.state === "partial" || info.state === "complete";
}

/** @type {(() => void)[]} */
const renderers = [];
let isRenderScheduled = false;

export function requestRender() {
  if (isRenderScheduled) return;
  isRenderScheduled = true;
  requestAnimationFrame(() => {
    isRenderScheduled = false;
    for (const render of renderers) render();
  });
}

/**
 * @param {() => void} render
 * @param {() => unknown[]} [getDependencies] If given, `render` runs only when one of these values changes.
 */
export function addRenderer(render, getDependencies) {
  /** @type {unknown[] | undefined} */
  let previous;
  renderers.push(() => {
    const current = getDependencies?.();
    if (current && previous && current.every((value, index) => value === previous?.[index])) return;
    previous = current;
    render();
  });
}
