// A short message above the image.

import { getErrorMessage } from "./api.js";
import { getElement, setText } from "./dom.js";

const [NOTICE_DURATION_MS, ERROR_DURATION_MS] = [4000, 9000];

const toast = getElement("#toast");
let hideTimer = 0;

/**
 * @param {string} text
 * @param {{ isError?: boolean, action?: { title: string, run: () => unknown } }} [options]
 */
export function showToast(text, { isError = false, action } = {}) {
  const hideToast = () => {
    toast.hidden = true;
  };
  setText("#toast-text", text);
  setText("#toast-action", action?.title);
  getElement("#toast-action").onclick = () => {
    hideToast();
    if (action) reportErrors(action.run);
  };
  toast.classList.toggle("error", isError);
  toast.hidden = false;
  clearTimeout(hideTimer);
  hideTimer = setTimeout(hideToast, isError ? ERROR_DURATION_MS : NOTICE_DURATION_MS);
}

/**
 * Runs `action`, and shows its error if it throws or rejects.
 * @param {() => unknown} action
 */
export async function reportErrors(action) {
  try {
    await action();
  } catch (error) {
    showToast(getErrorMessage(error), { isError: true });
  }
}
