// Reads a camera frame at the size that the model needs.
import { readPixels } from "./rendering.js";

const canvas = document.createElement("canvas");
let frameWords = new Uint32Array();
let scaledWords = new Uint32Array();

/** Resolves to the current frame of `video`, scaled to `size`. The next call reuses its pixels. */
export async function readFrame(video, size) {
  // Copying the pixels is three times faster than drawing them, but it would ignore a rotation or a flip.
  const frame = "rotation" in (globalThis.VideoFrame?.prototype ?? {}) ? new VideoFrame(video) : null;
  try {
    const { width, height } = frame?.visibleRect ?? {};
    if (frame?.rotation !== 0 || frame.flip || width !== video.videoWidth || height !== video.videoHeight) {
      return readPixels(canvas, video, size);
    }
    if (frameWords.length !== width * height) frameWords = new Uint32Array(width * height);
    const planes = await frame.copyTo(frameWords, { format: "RGBX" }).catch(() => []);
    return planes.length === 1 ? scaleFrame([width, height], size) : readPixels(canvas, video, size);
  } finally {
    frame?.close();
  }
}

/** Averages four samples for each pixel, with red and blue in one addition. */
function scaleFrame([frameWidth, frameHeight], [width, height]) {
  if (scaledWords.length !== width * height) scaledWords = new Uint32Array(width * height);
  const [source, result] = [frameWords, scaledWords];
  const columns = new Int32Array(2 * width).map((_, x) => ((x + 0.5) * frameWidth) / (2 * width));
  for (let y = 0, index = 0; y < height; y++) {
    const upper = Math.floor(((y + 0.25) * frameHeight) / height) * frameWidth;
    const lower = Math.floor(((y + 0.75) * frameHeight) / height) * frameWidth;
    for (let x = 0; x < columns.length; x += 2) {
      const a = source[upper + columns[x]], b = source[upper + columns[x + 1]];
      const c = source[lower + columns[x]], d = source[lower + columns[x + 1]];
      const redBlue = (a & 0xff00ff) + (b & 0xff00ff) + (c & 0xff00ff) + (d & 0xff00ff) + 0x20002;
      const green = (a & 0xff00) + (b & 0xff00) + (c & 0xff00) + (d & 0xff00) + 0x200;
      result[index++] = ((redBlue >> 2) & 0xff00ff) | ((green >> 2) & 0xff00);
    }
  }
  return { data: new Uint8ClampedArray(result.buffer), width, height };
}
