// Starts the page.

/** @import { Project } from "./types.js" */
import { getErrorMessage, requestJson } from "./api.js";
import { initBindings } from "./bindings.js";
import { setText } from "./dom.js";
import { initDraft } from "./draft.js";
import { restoreEdits } from "./edits.js";
import { initGuides } from "./guides.js";
import { openImage, openSuggested } from "./navigation.js";
import { initOverlay } from "./overlay.js";
import { initActionBar } from "./panels/action_bar.js";
import { initClassList } from "./panels/class_list.js";
import { initHeader } from "./panels/header.js";
import { initImageList } from "./panels/image_list.js";
import { initModelPanel } from "./panels/model_panel.js";
import { initOptionsBar } from "./panels/options_bar.js";
import { initTrainingDialog } from "./panels/training_dialog.js";
import { showWelcomeDialog } from "./panels/welcome_dialog.js";
import { initStage } from "./stage.js";
import { hasLabels, requestRender, state } from "./state.js";
import { syncState } from "./sync.js";

async function loadProject() {
  /** @type {Project} */
  const project = await requestJson("GET", "api/project");
  Object.assign(state, {
    projectId: project.id,
    serverId: project.server_id,
    cursor: project.cursor,
    images: new Map(project.images.map((info) => [info.id, info])),
  });
  document.title = `${project.name} · dgseg label`;
  setText("#project-name", project.name);
  restoreEdits();
  await syncState();
  if (!project.images.some(hasLabels) && state.unsavedEdits.length === 0) showWelcomeDialog();
  const linkedInfo = project.images.find(({ id }) => location.hash === `#${encodeURIComponent(id)}`);
  if (linkedInfo) await openImage(linkedInfo.id);
  else if (!(await openSuggested()) && project.images.length > 0) await openImage(project.images[0].id);
}

initStage();
initOverlay();
initGuides();
initDraft();
initHeader();
initOptionsBar();
initActionBar();
initImageList();
initClassList();
initModelPanel();
initTrainingDialog();
initBindings();
document.addEventListener("visibilitychange", syncState);
loadProject()
  .catch((error) => {
    state.imageError = getErrorMessage(error);
  })
  .finally(requestRender);
