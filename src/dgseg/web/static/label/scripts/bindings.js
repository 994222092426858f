// Connects the commands to the keyboard, to their buttons, and to the help dialog.

/** @import { Command } from "./types.js" */
import { COMMAND_GROUPS } from "./commands.js";
import { createElement, getElement } from "./dom.js";
import { applyDraft } from "./draft.js";
import { CLASS_KEYS } from "./panels/class_list.js";
import { addRenderer, requestRender, state } from "./state.js";
import { reportErrors } from "./toast.js";

/** @type {Record<string, Command>} */
const COMMANDS = Object.assign({}, ...Object.values(COMMAND_GROUPS));
/** @type {Record<string, string>} */
const KEY_LABELS = {
  mod: navigator.userAgent.includes("Mac") ? "⌘" : "Ctrl",
  arrowleft: "←",
  arrowright: "→",
  arrowup: "↑",
  arrowdown: "↓",
  escape: "Esc",
};
/** @type {Record<string, [title: string, input: string][]>} Help entries that are not commands. */
const EXTRA_HELP = {
  Classes: [["Choose, and apply the preview", "1 … 9, 0"]],
  "Mouse and touch": [
    ["Exclude a part", "Right or Shift click"],
    ["Zoom", "Wheel or pinch"],
    ["Pan", "Space drag or two fingers"],
  ],
};

export function initBindings() {
  window.addEventListener("keydown", handleKey);
  // A clicked control gives up the focus, so that Enter and Space keep their meaning on the stage.
  document.addEventListener("click", ({ target, detail }) => {
    if (!(target instanceof Element)) return;
    const control = target.closest("button, [type=range]");
    if (detail > 0 && control instanceof HTMLElement) control.blur();
    if (target.closest("[data-close]")) target.closest("dialog")?.close();
  });
  for (const button of document.querySelectorAll("button")) {
    if (button.dataset.command) bindButton(button, COMMANDS[button.dataset.command]);
  }
  buildHelp();
}

/** @param {Command} command */
function isEnabled(command) {
  return command.isEnabled?.() ?? true;
}

/** @param {() => unknown} action */
function runAction(action) {
  reportErrors(action).then(requestRender);
  requestRender();
}

/** @param {string} key */
function formatKey(key) {
  const parts = key.split(/(?<=.)\+/);
  return parts.map((part) => KEY_LABELS[part] ?? part[0].toUpperCase() + part.slice(1)).join(" ");
}

/**
 * @param {HTMLButtonElement} button
 * @param {Command} command
 */
function bindButton(button, command) {
  button.title = command.keys.length ? `${command.title} (${formatKey(command.keys[0])})` : command.title;
  if (button.classList.contains("icon")) button.ariaLabel = command.title;
  // `disabled` would drop a click that comes before the next render.
  button.addEventListener("click", () => isEnabled(command) && runAction(command.run));
  const isDimmed = () => !isEnabled(command) || Boolean(command.isDimmed?.());
  addRenderer(
    () => {
      button.ariaDisabled = String(isDimmed());
      button.ariaPressed = command.isActive ? String(command.isActive()) : null;
    },
    () => [isDimmed(), command.isActive?.()],
  );
}

/** @param {KeyboardEvent} event */
function handleKey(event) {
  const { target } = event;
  const key = event.key.toLowerCase();
  const isTyping = target instanceof HTMLInputElement && target.type === "text";
  const isNativeKey = target !== document.body && (key === "enter" || key.startsWith("arrow"));
  const isOnControl = isNativeKey && (key === "enter" || target instanceof HTMLInputElement);
  if (isTyping && key === "escape") target.blur();
  if (isTyping || isOnControl || document.querySelector("dialog[open]")) return;

  // Some layouts need Shift or AltGr for a digit or a symbol, so these are not modifiers there.
  const isSymbol = /^[^a-z]$/.test(key);
  const hasMod = event.metaKey || (event.ctrlKey && !event.altKey);
  if (event.altKey && !isSymbol) return;
  const combination = `${hasMod ? "mod+" : ""}${event.shiftKey && !isSymbol ? "shift+" : ""}${key}`;
  const classIndex = CLASS_KEYS.indexOf(combination);
  const command = Object.values(COMMANDS).find(({ keys }) => keys.includes(combination));
  if (state.classes[classIndex]) {
    state.classIndex = classIndex;
    runAction(applyDraft);
  } else if (command && isEnabled(command)) {
    // A held key must not accept images that nobody has reviewed.
    if (!(event.repeat && command === COMMANDS.accept)) runAction(command.run);
  } else return;
  event.preventDefault();
}

function buildHelp() {
  for (const heading of new Set([...Object.keys(COMMAND_GROUPS), ...Object.keys(EXTRA_HELP)])) {
    const commands = Object.values(COMMAND_GROUPS[heading] ?? {}).filter(({ keys }) => keys.length > 0);
    const entries = [
      ...(EXTRA_HELP[heading] ?? []),
      ...commands.map(({ title, keys }) => [title, formatKey(keys[0])]),
    ];
    const rows = entries.map(([title, input]) => createElement("p", title, createElement("kbd", input)));
    getElement("#help-groups").append(createElement("section", createElement("h3", heading), ...rows));
  }
}
