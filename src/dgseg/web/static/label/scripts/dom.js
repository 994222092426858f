// DOM access and text formatting. Users' text reaches the DOM only through `textContent` and attributes.

/** @import { Colour } from "./types.js" */

/**
 * @template {Element} [T=HTMLElement]
 * @param {string} selector
 * @param {new () => T} [type]
 * @param {ParentNode} [parent]
 * @returns {T}
 */
export function getElement(selector, type, parent = document) {
  const element = parent.querySelector(selector);
  if (!(element instanceof (type ?? HTMLElement))) throw new TypeError(`No element matches ${selector}.`);
  return /** @type {T} */ (element);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {...(Node | string)} children
 */
export function createElement(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

/** @param {string} selector */
export function cloneTemplate(selector) {
  const content = document.importNode(getElement(selector, HTMLTemplateElement).content, true);
  return getElement("*", HTMLElement, content);
}

/**
 * Hides the element if `text` is empty.
 * @param {string} selector
 * @param {string | null | undefined} text
 * @param {ParentNode} [parent]
 */
export function setText(selector, text, parent) {
  const element = getElement(selector, HTMLElement, parent);
  if (element.textContent !== (text ?? "")) element.textContent = text ?? "";
  element.hidden = !text;
}

/**
 * @param {string} selector
 * @param {"off" | "busy" | "ready" | "error"} level
 * @param {string} text
 */
export function setStatus(selector, level, text) {
  getElement(selector).dataset.level = level;
  setText(selector, text);
}

/** @param {HTMLCanvasElement} canvas */
export function getContext(canvas) {
  return /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
}

/** @param {Colour} [colour] */
export function formatColour(colour = [255, 255, 255]) {
  return `#${colour.map((channel) => channel.toString(16).padStart(2, "0")).join("")}`;
}

/** @param {number} fraction */
export function formatPercent(fraction) {
  return fraction > 0 && fraction < 0.01 ? "<1%" : `${Math.round(100 * fraction)}%`;
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function formatCount(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
