// Choosing, adding, renaming and recolouring classes.

import { requestJson, sendRequest } from "../api.js";
import { cloneTemplate, formatColour, formatPercent, getElement, setText } from "../dom.js";
import { queueWrite } from "../edits.js";
import { addRenderer, requestRender, state, updateClasses } from "../state.js";
import { syncState } from "../sync.js";
import { reportErrors } from "../toast.js";

export const CLASS_KEYS = [..."1234567890"];

const list = getElement("#class-list");

export function initClassList() {
  const nameInput = getElement("#class-name", HTMLInputElement);
  getElement("#class-form").addEventListener("submit", (event) => {
    event.preventDefault();
    const name = nameInput.value.trim();
    nameInput.value = "";
    nameInput.blur();
    if (!name) return;
    reportErrors(() => addClass(name));
    state.classIndex = state.classes.findIndex((existing) => existing.name === name);
    renderClasses(); // the next key may rename the new row
    requestRender();
  });
  addRenderer(renderClasses, () => [JSON.stringify(state.classes), state.classIndex]);
  addRenderer(
    () => list.children[state.classIndex]?.scrollIntoView({ block: "nearest" }),
    () => [state.classIndex],
  );
}

/**
 * Does nothing if the class exists. It is in `state.classes`, and can be painted with, before the server responds.
 * @param {string} name
 */
export async function addClass(name) {
  if (state.classes.some((existing) => existing.name === name)) return;
  const expectedIndex = state.classes.length;
  state.newClassNames.set(expectedIndex, name);
  updateClasses();
  try {
    await queueWrite(async () => {
      /** @type {{ class_index: number }} */
      const { class_index: classIndex } = await requestJson("POST", "api/classes", { name });
      // The indices differ if another tab has added a class since the last poll.
      if (state.classIndex === expectedIndex) state.classIndex = classIndex;
      for (const { body } of state.unsavedEdits) {
        if (body.kind === "paint" && body.class_index === expectedIndex) body.class_index = classIndex;
      }
    });
    await syncState();
  } finally {
    state.newClassNames.delete(expectedIndex);
    updateClasses();
    state.classIndex = Math.max(0, Math.min(state.classIndex, state.classes.length - 1));
    requestRender();
  }
}

/** @param {number} classIndex */
export function startRenaming(classIndex) {
  const row = list.children[classIndex];
  const input = getElement(".rename", HTMLInputElement, row);
  const nameButton = getElement(".name", HTMLElement, row);
  const { name } = state.classes[classIndex];
  Object.assign(input, { value: name, hidden: false });
  nameButton.style.display = "none";
  input.focus();
  input.select();
  input.onkeydown = ({ key }) => {
    if (key === "Escape") input.value = name;
    if (key !== "Enter") return;
    input.blur();
  };
  input.onblur = () => {
    input.hidden = true;
    nameButton.style.display = "";
    if (input.value.trim() !== name) changeClass(classIndex, { name: input.value.trim() });
  };
}

/** @param {number} classIndex */
export function chooseColour(classIndex) {
  getElement("[type=color]", HTMLInputElement, list.children[classIndex]).showPicker();
}

/**
 * @param {number} classIndex
 * @param {{ name: string } | { colour: number[] }} change
 */
async function changeClass(classIndex, change) {
  await reportErrors(() => queueWrite(() => sendRequest("PATCH", `api/classes/${classIndex}`, change)));
  await syncState();
  renderClasses(); // resets the colour input if the change failed
}

/** @param {number} classIndex */
function createRow(classIndex) {
  const row = cloneTemplate("#class-template");
  const colourInput = getElement("[type=color]", HTMLInputElement, row);
  getElement("kbd", HTMLElement, row).textContent = CLASS_KEYS[classIndex] ?? "";
  row.addEventListener("click", () => {
    state.classIndex = classIndex;
    requestRender();
  });
  getElement(".edit", HTMLElement, row).addEventListener("click", () => startRenaming(classIndex));
  colourInput.addEventListener("change", () => {
    const colour = [1, 3, 5].map((start) => Number.parseInt(colourInput.value.slice(start, start + 2), 16));
    colourInput.blur();
    changeClass(classIndex, { colour });
  });
  return row;
}

function renderClasses() {
  for (const row of [...list.children].slice(state.classes.length)) row.remove();
  const totalPixelCount = state.classes.reduce((sum, { pixel_count: count }) => sum + count, 0);
  for (const [index, { name, colour, pixel_count: pixelCount }] of state.classes.entries()) {
    const row = list.children[index] ?? list.appendChild(createRow(index));
    row.classList.toggle("active", index === state.classIndex);
    Object.assign(getElement(".name", HTMLElement, row), {
      textContent: name,
      title: name,
      ariaPressed: String(index === state.classIndex),
    });
    getElement("[type=color]", HTMLInputElement, row).value = formatColour(colour);
    setText(".frequency", pixelCount ? formatPercent(pixelCount / totalPixelCount) : null, row);
  }
}
