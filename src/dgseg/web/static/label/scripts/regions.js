// Rasterising shapes into run-length regions. A pixel belongs to a shape if its centre does.

/** @import { Point, Region, Size } from "./types.js" */

/**
 * @param {Region} region
 * @returns {Generator<[start: number, end: number]>}
 */
export function* iterateRuns(region) {
  for (let index = 0; index < region.length; index += 2) yield [region[index], region[index + 1]];
}

/**
 * @param {Uint8Array} mask
 * @param {Region} region
 * @param {number} value
 */
export function fillRegion(mask, region, value) {
  for (const [start, end] of iterateRuns(region)) mask.fill(value, start, end);
}

/**
 * The union of `regions`. Runs that only touch stay apart, so no run crosses a row boundary.
 * @param {Region[]} regions
 */
export function mergeRegions(regions) {
  const runs = regions.flatMap((region) => [...iterateRuns(region)]).sort((a, b) => a[0] - b[0]);
  /** @type {Region} */
  const merged = [];
  for (const [start, end] of runs) {
    const lastIndex = merged.length - 1;
    if (start < merged[lastIndex]) merged[lastIndex] = Math.max(end, merged[lastIndex]);
    else merged.push(start, end);
  }
  return merged;
}

/**
 * @param {Size} size
 * @param {number} top
 * @param {number} bottom
 * @param {(y: number) => number[]} getCrossings The sorted x at which the line at `y` enters and leaves.
 */
function scanRows({ width, height }, top, bottom, getCrossings) {
  /** @type {Region} */
  const region = [];
  for (let row = Math.max(0, Math.floor(top)); row < Math.min(height, bottom); row++) {
    for (const [left, right] of iterateRuns(getCrossings(row + 0.5))) {
      const start = Math.max(0, Math.round(left));
      const end = Math.min(width, Math.round(right));
      if (start < end) region.push(row * width + start, row * width + end);
    }
  }
  return region;
}

/**
 * Fills by the even-odd rule.
 * @param {Point[]} vertices
 * @param {Size} size
 */
export function rasterisePolygon(vertices, size) {
  const ys = vertices.map(([, y]) => y);
  return scanRows(size, Math.min(...ys), Math.max(...ys), (y) =>
    vertices
      .flatMap(([x0, y0], index) => {
        const [x1, y1] = vertices[(index + 1) % vertices.length];
        return y0 <= y === y1 <= y ? [] : [x0 + ((y - y0) / (y1 - y0)) * (x1 - x0)];
      })
      .sort((a, b) => a - b),
  );
}

/**
 * A polyline with round joins and caps: a disc at each point, and a rectangle along each segment.
 * @param {Point[]} points
 * @param {number} diameter
 * @param {Size} size
 */
export function rasteriseStroke(points, diameter, size) {
  const radius = diameter / 2;
  // An odd diameter is centred on a pixel, and an even one on a corner, so that the width is exact.
  const snap = (/** @type {number} */ value) => (diameter % 2 ? Math.floor(value) + 0.5 : Math.round(value));
  const centres = points.map((point) => point.map(snap));
  const parts = centres.flatMap(([x, y], index) => {
    const disc = scanRows(size, y - radius, y + radius, (rowY) => {
      const halfWidth = Math.sqrt(Math.max(0, radius ** 2 - (rowY - y) ** 2));
      return [x - halfWidth, x + halfWidth];
    });
    const [nextX, nextY] = centres[index + 1] ?? [x, y];
    const length = Math.hypot(nextX - x, nextY - y);
    if (!length) return [disc];
    const [normalX, normalY] = [((y - nextY) / length) * radius, ((nextX - x) / length) * radius];
    /** @type {Point[]} */
    const corners = [
      [x + normalX, y + normalY],
      [nextX + normalX, nextY + normalY],
      [nextX - normalX, nextY - normalY],
      [x - normalX, y - normalY],
    ];
    return [disc, rasterisePolygon(corners, size)];
  });
  return mergeRegions(parts);
}
