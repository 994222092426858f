// How well the accepted images were predicted, and the state of the models.

import { createElement, formatCount, formatPercent, getElement, setStatus, setText } from "../dom.js";
import { isSamAvailable } from "../draft.js";
import { openImage } from "../navigation.js";
import { addRenderer, getCurrentInfo, state } from "../state.js";

const MAX_BAR_COUNT = 24;
/** The number of images in the headline figure. */
const RECENT_COUNT = 3;
/** A smaller rise of the recent mean over the one before it counts as a plateau. */
const MIN_GAIN = 0.01;

export function initModelPanel() {
  addRenderer(renderAccuracy, () => [state.model]);
  addRenderer(renderStatuses, () => [state.status, state.imageId, state.image?.prediction]);
}

/** @param {number[]} values */
function computeMean(values) {
  return values.reduce((sum, value) => sum + value, 0) / values.length;
}

/** @param {number[]} accuracies */
function getAdvice(accuracies) {
  if (accuracies.length === 0) return "Accept an image to see how well it was predicted.";
  if (accuracies.length < 2 * RECENT_COUNT) return "Label more images, until these bars level off.";
  const recentMean = computeMean(accuracies.slice(-RECENT_COUNT));
  const earlierMean = computeMean(accuracies.slice(-2 * RECENT_COUNT, -RECENT_COUNT));
  return recentMean - earlierMean < MIN_GAIN
    ? "The latest images were predicted no better. This is a good time to train."
    : "Predictions are still improving. More labels should help.";
}

function renderAccuracy() {
  const history = (state.model?.accuracy_history ?? []).slice(-MAX_BAR_COUNT);
  const accuracies = history.map(([, accuracy]) => accuracy);
  const recent = accuracies.slice(-RECENT_COUNT);
  getElement("#accuracy-section .figure").hidden = history.length === 0;
  setText("#accuracy-value", formatPercent(computeMean(recent)));
  setText(
    "#accuracy-caption",
    `mIoU, last ${recent.length > 1 ? formatCount(recent.length, "image") : "image"}`,
  );
  setText("#accuracy-advice", getAdvice(accuracies));
  const bars = history.map(([imageId, accuracy], index) => {
    const bar = createElement("button");
    bar.title = `${state.images.get(imageId)?.name}: ${formatPercent(accuracy)}`;
    bar.style.height = `${100 * accuracy}%`;
    bar.classList.toggle("recent", index >= history.length - RECENT_COUNT);
    bar.addEventListener("click", () => openImage(imageId));
    return bar;
  });
  getElement("#accuracy-chart").replaceChildren(...bars);
  getElement("#accuracy-chart").hidden = history.length === 0;
}

function renderStatuses() {
  const { status } = state;
  setText("#test-text", getCurrentInfo()?.is_test ? "In the test set" : "Set aside for testing");
  if (!status) return;
  if (!isSamAvailable()) setStatus("#sam-status", status.sam === "failed" ? "error" : "off", "Unavailable");
  else if (status.is_embedding_ready) setStatus("#sam-status", "ready", "Ready");
  else setStatus("#sam-status", "busy", status.sam === "ready" ? "Preparing image" : "Loading");

  if (status.model_error) setStatus("#model-status", "error", "Failed");
  else if (status.model === "loading") setStatus("#model-status", "busy", "Loading");
  else if (status.is_refitting) setStatus("#model-status", "busy", "Learning");
  else if (!status.is_prediction_ready) setStatus("#model-status", "busy", "Preparing image");
  else if (state.image?.prediction) setStatus("#model-status", "ready", "Up to date");
  else setStatus("#model-status", "off", "Needs labels");
  setText("#model-error", status.model_error ?? status.sam_error);
}
