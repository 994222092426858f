// The open image's name, and whether the edits are saved.

import { formatCount, getElement, setStatus, setText } from "../dom.js";
import { addRenderer, getCurrentInfo, isSaving, state } from "../state.js";

export function initHeader() {
  addRenderer(renderImageName, () => [state.imageId, state.listedIds]);
  addRenderer(renderSaveStatus);
}

function renderImageName() {
  const position = state.listedIds.indexOf(state.imageId ?? "") + 1;
  const total = state.listedIds.length;
  setText("#image-name", getCurrentInfo()?.name);
  setText(
    "#image-position",
    position ? `${position.toLocaleString("en")} of ${total.toLocaleString("en")}` : null,
  );
}

function renderSaveStatus() {
  const { saveError, connectionError, unsavedEdits } = state;
  if (saveError) setStatus("#save-status", "error", "Not saved");
  else if (isSaving()) setStatus("#save-status", "busy", "Saving…");
  else if (connectionError) setStatus("#save-status", "error", "Disconnected");
  else setStatus("#save-status", "ready", "Saved");

  const banner = getElement("#save-error");
  const unsavedText = `${formatCount(unsavedEdits.length, "edit")} not saved. ${connectionError ?? saveError}`;
  setText("#save-error-text", saveError ? unsavedText : connectionError);
  banner.hidden = !saveError && !connectionError;
  for (const button of banner.querySelectorAll("button")) button.hidden = !saveError;
}
