// Canvas work: reading pixels, drawing a mask's outline, and creating the cut-out.

const PALETTE = [0x2ee66b, 0xffc400, 0x29b6ff, 0xff5ca8, 0xb388ff, 0xff7043, 0x1de9d6, 0xe6ee4c];
// RGBA bytes as little-endian words, without alpha.
const PALETTE_WORDS = Uint32Array.from(PALETTE, (rgb) => (rgb >> 16) | (rgb & 0xff00) | ((rgb & 0xff) << 16));
const OUTLINE_ALPHA = 0xff << 24;
const FILL_ALPHA = 0x30 << 24;

let overlay = null; // Reused between frames.

export function getClassColor(index) {
  return `#${PALETTE[(index - 1) % PALETTE.length].toString(16)}`;
}

/** Scales `size` down, if needed, so that its longer side is at most `maxSide`. */
export function limitSize(size, maxSide) {
  const scale = Math.min(1, maxSide / Math.max(...size));
  return size.map((side) => Math.max(1, Math.round(side * scale)));
}

/** Draws a bitmap or a video frame on a canvas of `size`, and returns its pixels. */
export function readPixels(canvas, source, [width, height]) {
  const context = resizeCanvas(canvas, width, height).getContext("2d", { willReadFrequently: true });
  context.globalCompositeOperation = "copy";
  context.drawImage(source, 0, 0, width, height);
  return context.getImageData(0, 0, width, height);
}

/** Outlines and tints every class but 0. Returns the pixel count of each of those classes. */
export function drawOverlay(canvas, { mask, width, height }) {
  if (overlay?.width !== width || overlay.height !== height) overlay = new ImageData(width, height);
  const words = new Uint32Array(overlay.data.buffer).fill(0);
  const thickness = Math.ceil(Math.max(width, height) / 400);
  const rowStep = thickness * width;
  const pixelCounts = [];
  for (let y = 0, index = 0; y < height; y++) {
    const isBorderRow = y < thickness || y >= height - thickness;
    for (let x = 0; x < width; x++, index++) {
      const value = mask[index];
      if (value === 0) continue;
      const isOutline =
        isBorderRow || x < thickness || x >= width - thickness ||
        mask[index - thickness] !== value || mask[index + thickness] !== value ||
        mask[index - rowStep] !== value || mask[index + rowStep] !== value;
      words[index] = PALETTE_WORDS[(value - 1) % PALETTE.length] | (isOutline ? OUTLINE_ALPHA : FILL_ALPHA);
      while (pixelCounts.length <= value) pixelCounts.push(0);
      pixelCounts[value]++;
    }
  }
  resizeCanvas(canvas, width, height).getContext("2d").putImageData(overlay, 0, 0);
  return pixelCounts;
}

/** Resolves to a PNG of the photo's size. Pixels outside the mask are erased, not only made transparent. */
export function createCutout(image, mask) {
  const source = new Uint32Array(image.data.buffer);
  const words = source.map((word, index) => (mask[index] ? word : 0));
  const canvas = resizeCanvas(document.createElement("canvas"), image.width, image.height);
  canvas.getContext("2d").putImageData(new ImageData(new Uint8ClampedArray(words.buffer), image.width), 0, 0);
  return new Promise((resolve) => canvas.toBlob(resolve, "image/png"));
}

function resizeCanvas(canvas, width, height) {
  // Assigning a size reallocates the canvas, even if it is unchanged.
  return canvas.width === width && canvas.height === height ? canvas : Object.assign(canvas, { width, height });
}
