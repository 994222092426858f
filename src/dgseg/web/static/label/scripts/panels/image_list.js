// The thumbnails. Only the rows in view are in the DOM, so the list's length costs nothing.

/** @import { ImageInfo } from "../types.js" */
import { getImageUrl } from "../api.js";
import { cloneTemplate, formatPercent, getElement, setText } from "../dom.js";
import { openImage } from "../navigation.js";
import { addRenderer, hasLabels, requestRender, state } from "../state.js";

const COLUMN_COUNT = 2;
const MAX_NAME_LENGTH = 12;
/** A browser has six connections to a server, and edits must not wait for one. */
const MAX_CONCURRENT_LOADS = 2;
/** @type {Record<string, (info: ImageInfo) => boolean>} */
const FILTERS = {
  all: () => true,
  open: (info) => info.state === "unlabelled" || info.state === "partial",
  labelled: hasLabels,
  test: (info) => info.is_test,
};

const panel = getElement("#image-panel");
const scroller = getElement("#image-scroller");
const list = getElement("#image-list");
const filterButtons = getElement("#image-filters").querySelectorAll("button");
const rowHeight = Number(getComputedStyle(list).getPropertyValue("--row-height"));
/** @type {Map<string, HTMLElement>} */
const thumbnailById = new Map();
let filterName = "all";
let loadCount = 0;

export function initImageList() {
  for (const button of filterButtons) {
    button.addEventListener("click", () => {
      filterName = button.value;
      requestRender();
    });
  }
  getElement("main").addEventListener("pointerdown", () => panel.classList.remove("open"));
  scroller.addEventListener("scroll", renderThumbnails);
  new ResizeObserver(() => {
    revealCurrentImage();
    renderThumbnails();
  }).observe(scroller);
  addRenderer(applyFilter, () => [state.images, state.cursor, filterName]);
  addRenderer(revealCurrentImage, () => [state.imageId, filterName]);
  addRenderer(renderThumbnails, () => [state.listedIds, state.imageId, state.suggestedId]);
}

export function cycleFilter() {
  const names = Object.keys(FILTERS);
  filterName = names[(names.indexOf(filterName) + 1) % names.length];
}

function applyFilter() {
  const infos = [...state.images.values()];
  const completeCount = infos.filter((info) => info.state === "complete").length;
  state.listedIds = infos.filter(FILTERS[filterName]).map(({ id }) => id);
  list.style.setProperty("--row-count", String(Math.ceil(state.listedIds.length / COLUMN_COUNT)));
  setText(
    "#image-counts",
    `${completeCount.toLocaleString("en")} of ${infos.length.toLocaleString("en")} done`,
  );
  getElement("#image-list-empty").hidden = state.listedIds.length > 0 || infos.length === 0;
  for (const button of filterButtons) button.ariaPressed = String(button.value === filterName);
}

function revealCurrentImage() {
  const top = Math.floor(state.listedIds.indexOf(state.imageId ?? "") / COLUMN_COUNT) * rowHeight;
  const { scrollTop, clientHeight } = scroller;
  if (top < scrollTop || top + rowHeight > scrollTop + clientHeight) {
    scroller.scrollTop = top - (clientHeight - rowHeight) / 2;
  }
}

/** @param {string} imageId */
function createThumbnail(imageId) {
  const thumbnail = cloneTemplate("#thumbnail-template");
  thumbnail.dataset.id = imageId;
  thumbnail.addEventListener("click", () => {
    panel.classList.remove("open");
    openImage(imageId);
  });
  thumbnailById.set(imageId, thumbnail);
  return list.appendChild(thumbnail);
}

/** @param {ImageInfo} info */
function getBadgeText({ id, state: imageState, accuracy }) {
  if (imageState === "complete") return accuracy === null ? "✓" : `✓ ${formatPercent(accuracy)}`;
  if (imageState === "unlabelled")
    return id === state.suggestedId && id !== state.imageId ? "Suggested" : null;
  return imageState === "partial" ? "Started" : "Unreadable";
}

/**
 * Keeps the end of the name, where the files of a series differ.
 * @param {string} name
 */
function shortenName(name) {
  const characters = [...name.replace(/\.\w+$/, "")];
  return (characters.length > MAX_NAME_LENGTH ? "…" : "") + characters.slice(-MAX_NAME_LENGTH).join("");
}

function renderThumbnails() {
  const { scrollTop, clientHeight } = scroller;
  const firstIndex = COLUMN_COUNT * Math.max(0, Math.floor(scrollTop / rowHeight));
  const endIndex = COLUMN_COUNT * Math.ceil((scrollTop + clientHeight) / rowHeight);
  const visibleIds = state.listedIds.slice(firstIndex, endIndex);
  for (const [imageId, thumbnail] of thumbnailById) {
    if (!visibleIds.includes(imageId) && thumbnailById.delete(imageId)) thumbnail.remove();
  }
  for (const [offset, imageId] of visibleIds.entries()) {
    const info = /** @type {ImageInfo} */ (state.images.get(imageId));
    const thumbnail = thumbnailById.get(imageId) ?? createThumbnail(imageId);
    thumbnail.style.setProperty("--row", String(Math.floor((firstIndex + offset) / COLUMN_COUNT)));
    thumbnail.style.setProperty("--column", String(offset % COLUMN_COUNT));
    thumbnail.ariaCurrent = String(imageId === state.imageId);
    const accuracyText =
      info.accuracy === null ? "" : `\n${formatPercent(info.accuracy)} mIoU before your corrections`;
    thumbnail.title = info.error ?? info.name + accuracyText;
    setText(".name", shortenName(info.name), thumbnail);
    setText(".state", getBadgeText(info), thumbnail);
    getElement(".state", HTMLElement, thumbnail).dataset.state = info.state;
    getElement(".test", HTMLElement, thumbnail).hidden = !info.is_test;
  }
  loadThumbnails();
}

function loadThumbnails() {
  for (const [imageId, thumbnail] of thumbnailById) {
    const element = getElement("img", HTMLImageElement, thumbnail);
    if (loadCount >= MAX_CONCURRENT_LOADS) return;
    if (element.src) continue;
    loadCount++;
    element.onload = element.onerror = () => {
      element.classList.toggle("loaded", element.naturalWidth > 0);
      loadCount--;
      loadThumbnails();
    };
    element.src = getImageUrl(imageId, "thumbnail");
  }
}
