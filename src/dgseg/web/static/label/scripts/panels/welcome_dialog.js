// The first screen of a project without labels.

import { getErrorMessage } from "../api.js";
import { getElement, setText } from "../dom.js";
import { state } from "../state.js";
import { addClass } from "./class_list.js";

/** Asks for the classes if the project has none. */
export function showWelcomeDialog() {
  const dialog = getElement("#welcome-dialog", HTMLDialogElement);
  const input = getElement("#welcome-classes", HTMLInputElement);
  input.required = state.classes.length === 0;
  getElement("#welcome-classes-field").hidden = !input.required;
  getElement("#welcome-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    const names = input.value.split(",").flatMap((part) => part.trim() || []);
    try {
      for (const name of names.length === 1 ? ["background", ...names] : names) await addClass(name);
      dialog.close();
    } catch (error) {
      setText("#welcome-error", getErrorMessage(error));
    }
  });
  dialog.showModal();
}
