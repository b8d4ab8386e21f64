// From an image to a mask or class scores, as in runtimes/tasks and runtimes/images/upsampling.py.
import { computeContentBox, computeCoverSize, computeCropBox, scaleBox, writeInput } from "./preprocessing.js";

const WHOLE_IMAGE = [0, 0, 1, 1];

/** The pre- and postprocessing of the model that `info`, a manifest, describes. */
export class Task {
  constructor(info) {
    const { tongue } = info;
    const defaults = { fit: "stretch", crop_fraction: 1, interpolation: "area", pad_value: 0 };
    this.info = info;
    this.preprocessing = tongue
      ? { ...defaults, pixel_range: [0, 255], fit: tongue.fit, pad_value: tongue.pad_value }
      : { ...defaults, ...info.preprocessing };
    this.inputShape = info.inputs[0].shape;
    this.inputSize = [this.inputShape[3], this.inputShape[2]];
    // Reused, because touching newly allocated memory costs more than filling it.
    this.input = new Float32Array(this.inputShape.reduce((size, side) => size * side));
  }

  /** Returns the size to which `predict` resizes an image of `size`. A camera frame can be read at it. */
  computeResizedSize(size) {
    const { fit, crop_fraction } = this.preprocessing;
    return fit === "crop"
      ? computeCoverSize(size, this.inputSize, crop_fraction)
      : computeContentBox(size, this.inputSize, fit).slice(2);
  }

  /**
   * Runs the model on an image.
   * @param runModel Resolves an input tensor to the first output.
   * @param size The mask's size. It has the photo's aspect ratio, even if `image` is already resized.
   * @returns `{scores}` with each class's probability, or `{mask, width, height}` with class indices.
   */
  async predict(image, runModel, size = [image.width, image.height]) {
    const { fit, crop_fraction } = this.preprocessing;
    const isCrop = fit === "crop";
    const contentBox = computeContentBox(size, this.inputSize, isCrop ? "stretch" : fit);
    const run = async (box) => {
      writeInput(this.input, this.inputShape, image, box, contentBox, this.preprocessing);
      const output = await runModel(this.input);
      return output.subarray(0, output.length / this.inputShape[0]);
    };
    const box = isCrop ? computeCropBox(size, this.inputSize, crop_fraction) : WHOLE_IMAGE;
    if (this.info.task === "classification") return { scores: computeProbabilities(await run(box)) };
    const mask = isCrop
      ? await this.#predictWindows(run, box, size, contentBox)
      : this.#upsampleOutput(await run(box), size, contentBox);
    return { mask, width: size[0], height: size[1] };
  }

  /** Slides the crop over the image. Each pixel takes the window whose center is nearest. */
  async #predictWindows(run, [left, top, right, bottom], size, contentBox) {
    const mask = new Uint16Array(size[0] * size[1]);
    for (const x of planWindows(right - left)) {
      for (const y of planWindows(bottom - top)) {
        const box = [x.start, y.start, x.stop, y.stop];
        const [x0, y0, x1, y1] = scaleBox(box, size);
        const [keptX, keptY] = scaleBox([x.boundary, y.boundary, x.stop, y.stop], size);
        const windowMask = this.#upsampleOutput(await run(box), [x1 - x0, y1 - y0], contentBox);
        for (let row = keptY; row < y1; row++) {
          const offset = (row - y0) * (x1 - x0) - x0;
          mask.set(windowMask.subarray(offset + keptX, offset + x1), row * size[0] + keptX);
        }
      }
    }
    return mask;
  }

  #upsampleOutput(output, size, contentBox) {
    const { tongue, outputs: [{ shape, dtype }] } = this.info;
    const [xAxis, yAxis] = [0, 1].map((axis) =>
      createAxis(size[axis], contentBox[axis], contentBox[axis + 2], this.inputSize[axis], shape.at(-1 - axis)),
    );
    if (dtype === "int64") return upsampleNearest(output, xAxis, yAxis);
    if (output.length > xAxis.cellCount * yAxis.cellCount) return upsampleArgmax(output, xAxis, yAxis);
    const threshold = tongue ? tongue.threshold : output.every((x) => x >= 0 && x <= 1) ? 0.5 : 0;
    if (tongue && !hasMinArea(output, threshold, tongue.min_area, xAxis, yAxis)) {
      return new Uint16Array(size[0] * size[1]);
    }
    // The threshold is the background's score.
    const scores = new Float32Array(2 * output.length).fill(threshold);
    scores.set(output, output.length);
    return upsampleArgmax(scores, xAxis, yAxis);
  }
}

/** Maps the mask's pixels to the output's cells along one axis. */
function createAxis(pixelCount, contentOffset, contentLength, inputLength, cellCount) {
  const positions = new Float64Array(pixelCount);
  // The pixels from firstPixels[cell] to firstPixels[cell + 1] lie between that cell's center and the next.
  const firstPixels = new Int32Array(cellCount + 1).fill(pixelCount);
  for (let pixel = 0, cell = 0; pixel < pixelCount; pixel++) {
    const inInput = contentOffset + ((pixel + 0.5) * contentLength) / pixelCount;
    positions[pixel] = Math.min(Math.max((inInput * cellCount) / inputLength - 0.5, 0), cellCount - 1);
    while (cell <= positions[pixel]) firstPixels[cell++] = pixel;
  }
  const contentCells = [...Array(cellCount).keys()].filter((cell) => {
    const center = ((cell + 0.5) * inputLength) / cellCount;
    return center >= contentOffset && center < contentOffset + contentLength;
  });
  return { pixelCount, cellCount, positions, firstPixels, contentCells };
}

function hasMinArea(logits, threshold, minArea, xAxis, yAxis) {
  let count = 0;
  for (const y of yAxis.contentCells) {
    for (const x of xAxis.contentCells) count += logits[y * xAxis.cellCount + x] > threshold;
  }
  return count >= minArea * xAxis.contentCells.length * yAxis.contentCells.length;
}

/** Upsamples each class's scores bilinearly, and takes the argmax. */
function upsampleArgmax(scores, xAxis, yAxis) {
  const { cellCount: columns, pixelCount: width } = xAxis;
  const planeSize = columns * yAxis.cellCount;
  const classCount = scores.length / planeSize;
  const cellClasses = new Uint16Array(planeSize);
  for (let index = 1; index < classCount; index++) {
    for (let cell = 0; cell < planeSize; cell++) {
      if (scores[index * planeSize + cell] > scores[cellClasses[cell] * planeSize + cell]) cellClasses[cell] = index;
    }
  }
  const mask = new Uint16Array(width * yAxis.pixelCount);
  for (let row = 0; row < yAxis.cellCount; row++) {
    const down = row + 1 < yAxis.cellCount ? columns : 0;
    for (let column = 0; column < columns; column++) {
      const cell = row * columns + column;
      const right = column + 1 < columns ? 1 : 0;
      const corner = cellClasses[cell];
      // A class that wins at all four corners wins between them.
      const isUniform =
        corner === cellClasses[cell + right] &&
        corner === cellClasses[cell + down] &&
        corner === cellClasses[cell + down + right];
      if (isUniform && corner === 0) continue;
      for (let y = yAxis.firstPixels[row]; y < yAxis.firstPixels[row + 1]; y++) {
        for (let x = xAxis.firstPixels[column]; x < xAxis.firstPixels[column + 1]; x++) {
          mask[y * width + x] = isUniform
            ? corner
            : interpolateArgmax(scores, planeSize, cell, right, down, xAxis.positions[x] - column, yAxis.positions[y] - row);
        }
      }
    }
  }
  return mask;
}

function interpolateArgmax(scores, planeSize, cell, right, down, xWeight, yWeight) {
  let argmax = 0;
  let maximum = -Infinity;
  for (let index = 0, offset = cell; offset < scores.length; index++, offset += planeSize) {
    const upper = scores[offset] + (scores[offset + right] - scores[offset]) * xWeight;
    const lower = scores[offset + down] + (scores[offset + down + right] - scores[offset + down]) * xWeight;
    const value = upper + (lower - upper) * yWeight;
    if (value > maximum) {
      argmax = index;
      maximum = value;
    }
  }
  return argmax;
}

function upsampleNearest(classes, xAxis, yAxis) {
  const mask = new Uint16Array(xAxis.pixelCount * yAxis.pixelCount);
  for (let y = 0, index = 0; y < yAxis.pixelCount; y++) {
    const offset = Math.round(yAxis.positions[y]) * xAxis.cellCount;
    for (const position of xAxis.positions) mask[index++] = classes[offset + Math.round(position)];
  }
  return mask;
}

/** Along an axis of length 1: each window's extent, and where it takes over from the previous window. */
function planWindows(length) {
  const count = Math.ceil(1 / length - 1e-9);
  const stride = count > 1 ? (1 - length) / (count - 1) : 0;
  return Array.from({ length: count }, (_, index) => ({
    start: index * stride,
    stop: Math.min(1, index * stride + length),
    boundary: index && ((2 * index - 1) * stride + length) / 2,
  }));
}

function computeProbabilities(output) {
  // A single value is the logit of class 1.
  let values = output.length === 1 ? [0, output[0]] : [...output];
  const computeSum = () => values.reduce((sum, value) => sum + value);
  const isSoftmax = output.length > 1 && values.every((x) => x >= 0) && Math.abs(computeSum() - 1) < 0.02;
  if (!isSoftmax) {
    const maximum = values.reduce((a, b) => Math.max(a, b));
    values = values.map((value) => Math.exp(value - maximum));
  }
  const total = computeSum();
  return values.map((value) => value / total);
}
