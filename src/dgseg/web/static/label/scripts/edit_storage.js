// Keeps unsaved edits in localStorage, so that they survive a reload and a restart of the server.
// Each edit has its own key, so that tabs do not overwrite each other's.

/** @import { Edit } from "./types.js" */
import { state } from "./state.js";

function getKeyPrefix() {
  return `dgseg-edit:${state.projectId}:`;
}

/** @param {Edit} edit */
export function storeEdit(edit) {
  try {
    localStorage.setItem(getKeyPrefix() + edit.id, JSON.stringify(edit));
  } catch {
    // Storage is full or disabled. The edit stays in memory, and the page warns before it is closed.
  }
}

/** @param {Edit} edit */
export function removeStoredEdit(edit) {
  try {
    localStorage.removeItem(getKeyPrefix() + edit.id);
  } catch {
    // Storage is disabled, so the edit was never stored.
  }
}

/** @returns {Edit[]} Oldest first. */
export function readStoredEdits() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(getKeyPrefix()));
    return keys.sort().map((key) => JSON.parse(localStorage[key]));
  } catch {
    return [];
  }
}
