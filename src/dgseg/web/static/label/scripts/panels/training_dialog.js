// Starting and cancelling the full training, its progress, and its result.

/** @import { ModelSummary, TrainingStatus } from "../types.js" */
import { getErrorMessage, sendRequest } from "../api.js";
import { createElement, formatCount, formatPercent, getElement, setText } from "../dom.js";
import { queueWrite, saveEdits } from "../edits.js";
import { addRenderer, hasLabels, requestRender, state } from "../state.js";
import { syncState } from "../sync.js";
import { showToast } from "../toast.js";

/** The server gives no interval for fewer test images. */
const MIN_INTERVAL_IMAGE_COUNT = 5;

const dialog = getElement("#training-dialog", HTMLDialogElement);
/** @type {string | null} */
let requestError = null;
let wasRunning = false;

export function initTrainingDialog() {
  getElement("#training-form").addEventListener("submit", (event) => {
    event.preventDefault();
    if (state.unsavedEdits.length > 0) saveEdits();
    controlTraining("POST", {
      steps: getElement("#training-steps", HTMLInputElement).valueAsNumber || null,
    });
  });
  getElement("#training-cancel").addEventListener("click", () => controlTraining("DELETE"));
  addRenderer(renderSummary, () => [state.images, state.cursor, state.pendingWriteCount]);
  addRenderer(
    () => state.status && renderProgress(state.status.training),
    () => [JSON.stringify(state.status?.training), state.model, requestError],
  );
  addRenderer(
    () => state.model && renderResult(state.model),
    () => [state.model],
  );
}

/**
 * @param {"POST" | "DELETE"} method
 * @param {object} [body]
 */
async function controlTraining(method, body) {
  requestError = await queueWrite(() => sendRequest(method, "api/training", body)).then(
    () => null,
    getErrorMessage,
  );
  await syncState();
  requestRender();
}

function renderSummary() {
  const labelled = [...state.images.values()].filter(hasLabels);
  const testCount = labelled.filter((info) => info.is_test).length;
  const trainingCount = labelled.length - testCount;
  const sentences = [
    trainingCount
      ? `Fine-tunes the network on your ${formatCount(trainingCount, "labelled image")}. On a CPU this takes minutes.`
      : "Label at least one image that is not in the test set.",
  ];
  if (testCount) sentences.push(`It is then scored on ${formatCount(testCount, "test image")}.`);
  if (testCount < MIN_INTERVAL_IMAGE_COUNT) {
    sentences.push(
      `For a score with an interval, label ${MIN_INTERVAL_IMAGE_COUNT} or more test images (T).`,
    );
  }
  setText("#training-summary", sentences.join(" "));
  const isCountOutdated =
    state.pendingWriteCount > 0 ||
    [...state.savedRevisions].some(([id, revision]) => revision > (state.images.get(id)?.revision ?? 0));
  getElement("#training-start", HTMLButtonElement).disabled = trainingCount === 0 && !isCountOutdated;
}

/** @param {TrainingStatus} training */
function renderProgress({
  state: phase,
  task,
  completed,
  total,
  remaining_seconds: seconds,
  warnings,
  error,
}) {
  const isRunning = phase === "running";
  const fraction = isRunning && total ? completed / total : 0;
  const hasModel = Boolean(state.model?.run_name);
  getElement("#training-progress").hidden = !isRunning;
  getElement("#training-form").hidden = isRunning;
  getElement("#training-result").hidden = isRunning || !hasModel;
  setText("#training-title", isRunning ? "Training" : hasModel ? "Your model" : "Train a model");
  setText("#training-start", hasModel ? "Train again" : "Start training");
  setText("#training-task", task || "Starting…");
  const remaining = seconds
    ? `, ${seconds < 90 ? `${Math.ceil(seconds)} s` : `${Math.round(seconds / 60)} min`} left`
    : "";
  setText("#training-count", total ? `${completed} of ${total}${remaining}` : null);
  const bar = getElement("#training-bar", HTMLProgressElement);
  if (total) bar.value = fraction;
  else bar.removeAttribute("value");
  setText("#training-error", requestError ?? error);
  getElement("#training-notes").hidden = warnings.length === 0;
  getElement("#training-warnings").replaceChildren(
    ...warnings.map((warning) => createElement("li", warning)),
  );
  setText(
    "#train-text",
    isRunning ? `Training ${formatPercent(fraction)}` : hasModel ? "Model and training" : "Train a model",
  );
  getElement("#train-button").style.setProperty("--progress", `${100 * fraction}%`);

  if (wasRunning && !dialog.open && (phase === "finished" || phase === "failed")) {
    const action = { title: "Show", run: () => dialog.showModal() };
    showToast(`The training has ${phase}.`, { isError: phase === "failed", action });
  }
  wasRunning = isRunning;
}

/**
 * @param {string} title
 * @param {number} value
 * @param {[number, number] | null} interval
 * @param {"auto" | "exceptZero"} signDisplay
 */
function createScoreCard(title, value, interval, signDisplay) {
  const { format } = new Intl.NumberFormat("en", {
    minimumFractionDigits: 1,
    maximumFractionDigits: 1,
    signDisplay,
  });
  const note = interval
    ? `95% interval ${interval.map(format).join(" to ")}`
    : "Too few images for an interval";
  const parts = [
    createElement("span", title),
    createElement("strong", format(value)),
    createElement("span", note),
  ];
  return createElement("div", ...parts);
}

/** @param {string} text */
function createCopyButton(text) {
  const button = createElement("button", "Copy");
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
  });
  return button;
}

/** @param {ModelSummary} model */
function renderResult({ run_name: runName, test_scores: scores, commands }) {
  setText("#training-result-text", `Run ${runName} is trained, and this page now predicts with it.`);
  const cards = [];
  if (scores) {
    const title = `${scores.metric} on ${formatCount(scores.image_count, "test image")}`;
    cards.push(createScoreCard(title, scores.score, scores.interval, "auto"));
    if (scores.gain !== null) {
      cards.push(
        createScoreCard("Gain over the starting model", scores.gain, scores.gain_interval, "exceptZero"),
      );
    }
  }
  getElement("#test-scores").replaceChildren(...cards);
  getElement("#commands").replaceChildren(
    ...commands.flatMap(({ title, text }) => [
      createElement("span", title),
      createElement("code", text),
      createCopyButton(text),
    ]),
  );
}
