/** The page of `dgseg serve`: sends a dropped image to the server, and shows the result. */

import { MaskView } from "./mask_view.js";

/** @typedef {import("./mask_view.js").RleResult} RleResult */
/**
 * @typedef {object} ServerInfo
 * @property {string} encoder
 * @property {string[]} classes
 * @property {string[]} colours
 * @property {string[]} formats
 * @property {Record<string, unknown>} protocol
 */

/** @param {string} id */
function getElement(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

const canvas = /** @type {HTMLCanvasElement} */ (getElement("view"));
const fileInput = /** @type {HTMLInputElement} */ (getElement("file"));
const opacityInput = /** @type {HTMLInputElement} */ (getElement("opacity"));
/** `fetch` rejects a URL that is relative to one with a password. */
const baseUrl = location.origin + location.pathname;

/** @type {{file: File, view: MaskView} | null} */
let shown = null;
let pendingRequest = new AbortController();

/**
 * @param {string} path
 * @param {RequestInit} options
 */
async function sendRequest(path, options = {}) {
  const response = await fetch(new URL(path, baseUrl), options);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Error(body?.error ?? `The server answered ${response.status}.`);
}

/** @param {unknown} status a text or an error */
function showStatus(status) {
  getElement("status").textContent = status instanceof Error ? status.message : String(status);
  getElement("status").classList.toggle("error", status instanceof Error);
}

function drawView() {
  shown?.view.draw(opacityInput.valueAsNumber);
}

/** @param {number | null} classIndex */
function selectClass(classIndex) {
  shown?.view.selectClass(classIndex);
  drawView();
}

/**
 * @param {ServerInfo} info
 * @param {number} classIndex
 * @param {number} [fraction] of the image that the class covers
 */
function createClassRow(info, classIndex, fraction) {
  const row = document.createElement("li");
  row.append(info.classes[classIndex]);
  row.style.setProperty("--colour", info.colours[classIndex]);
  if (fraction !== undefined) {
    const text = fraction < 0.001 ? "< 0.1%" : `${(100 * fraction).toFixed(1)}%`;
    row.append(Object.assign(document.createElement("data"), { value: fraction, textContent: text }));
    row.tabIndex = 0;
    row.onpointerenter = row.onfocus = () => selectClass(classIndex);
    row.onpointerleave = row.onblur = () => selectClass(null);
  }
  return row;
}

/**
 * @param {ServerInfo} info
 * @param {RleResult} result
 */
function showResult(info, { width, height, trust, masks }) {
  getElement("trust").textContent = trust.toFixed(2);
  getElement("size").textContent = `${width}×${height}`;
  const rows = masks
    .toSorted((first, second) => second.area - first.area)
    .map((mask) => createClassRow(info, mask.class_index, mask.area / (width * height)));
  getElement("classes").replaceChildren(...rows);
  getElement("invitation").hidden = true;
  getElement("result").hidden = canvas.hidden = false;
  drawView();
}

/** @param {File | undefined} file */
async function segmentFile(file) {
  if (!file) return;
  pendingRequest.abort();
  pendingRequest = new AbortController();
  const { signal } = pendingRequest;
  getElement("stage").ariaBusy = "true";
  showStatus(`Segmenting ${file.name}…`);
  try {
    const info = await infoPromise;
    const startTime = performance.now();
    const response = await sendRequest("v1/predict?format=rle", { method: "POST", body: file, signal });
    /** @type {RleResult} */
    const result = await response.json();
    const milliseconds = Math.round(performance.now() - startTime);
    const photo = await createImageBitmap(file).catch(() => null);
    signal.throwIfAborted();
    shown?.view.photo?.close();
    shown = { file, view: new MaskView(canvas, photo, result, info.colours) };
    getElement("file-name").textContent = file.name;
    getElement("time").textContent = `${milliseconds} ms`;
    showResult(info, result);
    showStatus(photo ? "" : "This browser cannot display the file, so only its mask is shown.");
  } catch (error) {
    if (signal.aborted) return;
    showStatus(error);
  }
  getElement("stage").ariaBusy = "false";
}

/** @param {HTMLButtonElement} button */
async function downloadResult(button) {
  if (!shown) return;
  const { file } = shown;
  const response = await sendRequest(`v1/predict?format=${button.value}`, { method: "POST", body: file });
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await response.blob());
  link.download = file.name.replace(/\.[^.]*$/, "") + button.dataset.suffix;
  link.click();
  URL.revokeObjectURL(link.href);
}

async function loadInfo() {
  /** @type {ServerInfo} */
  const info = await (await sendRequest("info")).json();
  const { device, precision, runtime } = info.protocol;
  getElement("model").textContent =
    `${info.encoder} · ${info.classes.length} classes · ${device}, ${precision}, ${runtime}`;
  getElement("classes").replaceChildren(...info.classes.map((_, index) => createClassRow(info, index)));
  for (const button of getElement("downloads").querySelectorAll("button")) {
    button.hidden = !info.formats.includes(button.value);
    button.onclick = () => downloadResult(button).catch(showStatus);
  }
  return info;
}

const infoPromise = loadInfo();
infoPromise.catch(showStatus);
getElement("command").textContent =
  `curl --data-binary @photo.jpg ${new URL("v1/predict", baseUrl)} -o mask.png`;
getElement("choose").onclick = getElement("invitation").onclick = () => fileInput.click();
opacityInput.oninput = drawView;
fileInput.onchange = () => {
  segmentFile(fileInput.files?.[0]);
  fileInput.value = "";
};
document.onpaste = (event) => segmentFile(event.clipboardData?.files[0]);
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
};
document.ondragleave = () => document.body.classList.remove("dragging");
document.ondrop = (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  segmentFile(event.dataTransfer?.files[0]);
};
