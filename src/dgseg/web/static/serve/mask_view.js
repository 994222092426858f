/** Drawing an image with its run-length masks. */

/** @typedef {{class_index: number, area: number, segmentation: {counts: string}}} ClassMask */
/** @typedef {{width: number, height: number, trust: number, masks: ClassMask[]}} RleResult */

const MAX_SIDE_PIXELS = 2048;
const NO_CLASS = 255;

/**
 * COCO stores a length in groups of five bits. From the fourth on, it stores the difference to the length
 * two runs earlier.
 * @param {string} counts
 */
function decodeRunLengths(counts) {
  /** @type {number[]} */
  const lengths = [];
  let [value, factor] = [0, 1];
  for (const character of counts) {
    const bits = character.charCodeAt(0) - 48;
    value += (bits & 31) * factor;
    factor *= 32;
    if (bits & 32) continue;
    if (bits & 16) value -= factor;
    lengths.push(value + (lengths.length > 2 ? lengths[lengths.length - 2] : 0));
    [value, factor] = [0, 1];
  }
  return lengths;
}

/**
 * The class index of each pixel, in column-major order.
 * @param {RleResult} result
 */
function decodeMask({ width, height, masks }) {
  const indices = new Uint8Array(width * height).fill(NO_CLASS);
  for (const mask of masks) {
    let start = 0;
    for (const [runIndex, length] of decodeRunLengths(mask.segmentation.counts).entries()) {
      if (runIndex % 2) indices.fill(mask.class_index, start, start + length);
      start += length;
    }
  }
  return indices;
}

/** @param {HTMLCanvasElement} canvas */
function getContext(canvas) {
  return /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
}

export class MaskView {
  /**
   * @param {HTMLCanvasElement} canvas
   * @param {ImageBitmap | null} photo null for a format that the browser cannot decode
   * @param {RleResult} result
   * @param {string[]} colours the #rrggbb of each class
   */
  constructor(canvas, photo, result, colours) {
    const scale = Math.min(1, MAX_SIDE_PIXELS / Math.max(result.width, result.height));
    this.canvas = canvas;
    this.photo = photo;
    this.overlay = document.createElement("canvas");
    this.overlay.width = canvas.width = Math.ceil(result.width * scale);
    this.overlay.height = canvas.height = Math.ceil(result.height * scale);
    this.colours = colours.map((colour) => Number.parseInt(colour.slice(1), 16) * 256 + 255);
    this.indices = new Uint8Array(canvas.width * canvas.height);
    const { width, height } = canvas;
    const fullMask = decodeMask(result);
    for (let x = 0; x < width; x++) {
      const columnStart = Math.floor((x * result.width) / width) * result.height;
      for (let y = 0; y < height; y++) {
        this.indices[y * width + x] = fullMask[columnStart + Math.floor((y * result.height) / height)];
      }
    }
    this.selectClass(null);
  }

  /** @param {number | null} classIndex the only class to draw, or null for all */
  selectClass(classIndex) {
    const image = new ImageData(this.canvas.width, this.canvas.height);
    const pixels = new DataView(image.data.buffer);
    this.indices.forEach((index, offset) => {
      if (index === (classIndex ?? index)) pixels.setUint32(4 * offset, this.colours[index] ?? 0);
    });
    getContext(this.overlay).putImageData(image, 0, 0);
  }

  /** @param {number} opacity of the mask, from 0 to 1 */
  draw(opacity) {
    const context = getContext(this.canvas);
    context.reset();
    if (this.photo) {
      context.drawImage(this.photo, 0, 0, this.canvas.width, this.canvas.height);
      context.globalAlpha = opacity;
    }
    context.drawImage(this.overlay, 0, 0);
  }
}
