// The select, polygon and line tools. Their clicks give regions, which are previewed until one is applied.

/** @import { Draft, OpenImage, Point, Proposal, Region } from "./types.js" */
import { getImageUrl, requestJson } from "./api.js";
import { paintRegion } from "./edits.js";
import { mergeRegions, rasterisePolygon } from "./regions.js";
import { addRenderer, requestRender, state } from "./state.js";
import { reportErrors, showToast } from "./toast.js";

/** Repeats a click that was made before SAM was ready, as soon as it is. */
export function initDraft() {
  addRenderer(
    () => {
      if (state.draft?.isWaitingForSam && state.status?.is_embedding_ready) reportErrors(refreshDraft);
    },
    () => [state.status],
  );
}

export function getPreviewRegion() {
  return state.draft?.proposals[state.draft.proposalIndex]?.region ?? null;
}

export function isSamAvailable() {
  return state.status?.sam !== "failed" && state.status?.sam !== "disabled";
}

export function cancelDraft() {
  state.draft = null;
  state.isExcluding = false;
  requestRender();
}

/**
 * @param {Point} position In image coordinates. Only a polygon's vertex may lie outside the image.
 * @param {boolean} isNegative
 */
export async function addPoint(position, isNegative) {
  const [x, y] = position;
  const { image } = state;
  if (!image || (state.tool !== "polygon" && (x < 0 || y < 0 || x >= image.width || y >= image.height)))
    return;
  if (isNegative && !state.draft) return showToast("Click the object first, then the parts to exclude.");
  state.draft ??= {
    points: [],
    proposals: [],
    proposalIndex: 0,
    pendingRequest: null,
    pendingStepCount: 0,
    isWaitingForSam: false,
    tracedSegments: new Map(),
  };
  state.draft.points.push({ position, isNegative });
  await refreshDraft();
}

export async function removeLastPoint() {
  state.draft?.points.pop();
  if (state.draft?.points.length) await refreshDraft();
  else cancelDraft();
}

/**
 * While a request is pending, the step applies to the proposals of its response.
 * @param {number} step
 */
export function cycleProposals(step) {
  const { draft } = state;
  if (draft?.pendingRequest) draft.pendingStepCount += step;
  else if (draft) selectProposal(draft, draft.proposalIndex + step);
}

/**
 * @param {Draft} draft
 * @param {number} index Wraps around.
 */
function selectProposal(draft, index) {
  const count = draft.proposals.length || 1;
  draft.proposalIndex = ((index % count) + count) % count;
}

/** Labels the region of the latest click, even if it is still pending. The next click starts a new draft. */
export function applyDraft() {
  const { draft } = state;
  const region = draft?.pendingRequest ? waitForRegion(draft) : getPreviewRegion();
  if (region && paintRegion(region, state.classIndex)) cancelDraft();
}

/**
 * If the clicks give no region, the result is empty, and the draft is restored unless another has replaced it.
 * @param {Draft} draft
 * @returns {Promise<Region>}
 */
async function waitForRegion(draft) {
  const { image, tool } = state;
  try {
    await draft.pendingRequest;
    if (draft.proposals.length > 0) return draft.proposals[draft.proposalIndex].region;
    const isLoading = draft.isWaitingForSam && isSamAvailable();
    showToast(
      `Nothing was labelled: ${isLoading ? "smart select is not ready" : "there is no region here"}.`,
    );
  } catch {
    // The caller of `refreshDraft` reports the error.
  }
  if (state.image === image && state.tool === tool) state.draft ??= draft;
  return [];
}

/** Recomputes the proposals. The response to an earlier request is ignored. */
export async function refreshDraft() {
  const { draft, image, tool } = state;
  if (!draft || !image) return;
  Object.assign(draft, { isWaitingForSam: false, pendingStepCount: 0 });
  const request = computeProposals(draft, image)
    .then((proposals) => {
      if (draft.pendingRequest !== request) return;
      draft.proposals = proposals.filter(({ region }) => region.length > 0);
      selectProposal(draft, draft.pendingStepCount);
      draft.isWaitingForSam = tool === "select" && !proposals.some(({ source }) => source === "sam");
    })
    .finally(() => {
      if (draft.pendingRequest === request) draft.pendingRequest = null;
      requestRender();
    });
  draft.pendingRequest = request;
  requestRender();
  await request;
}

/**
 * @param {Draft} draft
 * @param {OpenImage} image
 * @returns {Promise<Proposal[]>}
 */
async function computeProposals(draft, image) {
  if (state.tool === "polygon") {
    const vertices = draft.points.map(({ position }) => position);
    return [{ source: "shape", region: rasterisePolygon(vertices, image) }];
  }
  const getPixels = (/** @type {boolean} */ isNegative) =>
    draft.points
      .filter((point) => point.isNegative === isNegative)
      .map(({ position }) => position.map(Math.floor));
  if (state.tool === "line")
    return [{ source: "shape", region: await traceLine(draft, image, getPixels(false)) }];
  /** @type {{ proposals: Proposal[] }} */
  const { proposals } = await requestJson("POST", getImageUrl(image.id, "proposals"), {
    points: getPixels(false),
    negative_points: getPixels(true),
  });
  return proposals;
}

/**
 * @param {Draft} draft
 * @param {OpenImage} image
 * @param {number[][]} pixels
 */
async function traceLine({ tracedSegments }, image, pixels) {
  const width = state.isAutoWidth ? null : state.brushSize;
  const regions = [];
  for (const [index, end] of pixels.slice(1).entries()) {
    const body = { start: pixels[index], end, width };
    const key = JSON.stringify(body);
    if (!tracedSegments.has(key)) {
      /** @type {{ region: Region }} */
      const { region } = await requestJson("POST", getImageUrl(image.id, "trace"), body);
      tracedSegments.set(key, region);
    }
    regions.push(tracedSegments.get(key) ?? []);
  }
  return mergeRegions(regions);
}
