// From RGBA pixels to a model's input, as in runtimes/images/{geometry,preprocessing}.py.
// An image is `{data, width, height}`, a size is `[width, height]`, and a box is `[left, top, right, bottom]`
// in fractions of the image.

const KERNELS = {
  bilinear: { support: 1, evaluate: (x) => 1 - x },
  bicubic: {
    support: 2,
    evaluate: (x) => (x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((-0.5 * x + 2.5) * x - 4) * x + 2),
  },
};

/** Rounds halves to even, like Python's `round`. */
export function roundHalfEven(value) {
  return value % 1 === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

/** Returns `[left, top, width, height]` of the resized image inside the input. */
export function computeContentBox([width, height], [inputWidth, inputHeight], fit) {
  if (fit === "stretch") return [0, 0, inputWidth, inputHeight];
  const isWider = width * inputHeight >= height * inputWidth;
  const [numerator, denominator] = isWider ? [inputWidth, width] : [inputHeight, height];
  const [boxWidth, boxHeight] = [width, height].map((side) =>
    Math.max(1, Math.floor((2 * side * numerator + denominator) / (2 * denominator))),
  );
  return [(inputWidth - boxWidth) >> 1, (inputHeight - boxHeight) >> 1, boxWidth, boxHeight];
}

/** Returns the size that torchvision's `Resize` gives an image before `CenterCrop`. */
export function computeCoverSize([width, height], inputSize, cropFraction) {
  const [coverWidth, coverHeight] = inputSize.map((side) => Math.floor(side / cropFraction));
  return width * coverHeight >= height * coverWidth
    ? [Math.floor((width * coverHeight) / height), coverHeight]
    : [coverWidth, Math.floor((height * coverWidth) / width)];
}

export function computeCropBox(size, inputSize, cropFraction) {
  const cover = computeCoverSize(size, inputSize, cropFraction);
  const start = cover.map((side, axis) => roundHalfEven((side - inputSize[axis]) / 2));
  return [...start, ...start.map((value, axis) => value + inputSize[axis])].map((x, i) => x / cover[i % 2]);
}

/** Converts a box to whole pixels, at least one on each axis. */
export function scaleBox(box, size) {
  const start = size.map((side, axis) => Math.min(roundHalfEven(box[axis] * side), side - 1));
  return [...start, ...size.map((side, axis) => Math.max(start[axis] + 1, roundHalfEven(box[axis + 2] * side)))];
}

/**
 * Resizes a region of an image, and writes it into `tensor`, which has `shape`.
 * @param contentBox `[left, top, width, height]` in the input. The rest is padding.
 */
export function writeInput(tensor, shape, image, box, contentBox, { pixel_range, interpolation, pad_value }) {
  const [batch, channels, inputHeight, inputWidth] = shape;
  const [left, top, width, height] = contentBox;
  const { data } = resizeRegion(image, box, [width, height], interpolation);
  const [black, white] = pixel_range;
  const scale = (white - black) / 255;
  const planeSize = inputHeight * inputWidth;
  tensor.fill(pad_value * scale + black);
  for (let y = 0, source = 0; y < height; y++) {
    for (let x = 0, index = (top + y) * inputWidth + left; x < width; x++, index++, source += 4) {
      const red = data[source], green = data[source + 1], blue = data[source + 2];
      if (channels === 1) {
        tensor[index] = Math.round(0.299 * red + 0.587 * green + 0.114 * blue) * scale + black;
      } else {
        tensor[index] = red * scale + black;
        tensor[index + planeSize] = green * scale + black;
        tensor[index + 2 * planeSize] = blue * scale + black;
      }
    }
  }
  for (let item = 1; item < batch; item++) tensor.copyWithin(item * channels * planeSize, 0, channels * planeSize);
}

function resizeRegion(image, box, size, interpolation) {
  const imageSize = [image.width, image.height];
  if (interpolation !== "area") {
    return resample(image, box.map((x, i) => x * imageSize[i % 2]), size, interpolation);
  }
  let pixelBox = scaleBox(box, imageSize);
  // The Python side halves first, for speed, which moves the borders of the averaged areas.
  for (;;) {
    const sides = [pixelBox[2] - pixelBox[0], pixelBox[3] - pixelBox[1]];
    if (sides.some((side, axis) => side % 2 || side < 3 * size[axis])) return resample(image, pixelBox, size, "area");
    image = resample(image, pixelBox, sides.map((side) => side / 2), "area");
    pixelBox = [0, 0, image.width, image.height];
  }
}

function resample(image, [left, top, right, bottom], [width, height], interpolation) {
  const isWhole = left === 0 && top === 0 && right === image.width && bottom === image.height;
  if (isWhole && width === image.width && height === image.height) return image;
  const columns = resampleAndTranspose(image, computeTaps(left, right, image.width, width, interpolation));
  return resampleAndTranspose(columns, computeTaps(top, bottom, image.height, height, interpolation));
}

/** Resamples each row and writes it as a column, so that two calls resample both axes. */
function resampleAndTranspose({ data, width, height }, taps) {
  const result = new Uint8ClampedArray(taps.length * height * 4);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < taps.length; x++) {
      const { first, weights } = taps[x];
      let red = 0, green = 0, blue = 0;
      for (let tap = 0, source = (y * width + first) * 4; tap < weights.length; tap++, source += 4) {
        red += weights[tap] * data[source];
        green += weights[tap] * data[source + 1];
        blue += weights[tap] * data[source + 2];
      }
      const index = (x * height + y) * 4;
      result[index] = red;
      result[index + 1] = green;
      result[index + 2] = blue;
    }
  }
  return { data: result, width: height, height: taps.length };
}

/** For each of `count` output pixels over `start..stop`: the first source pixel and the normalized weights. */
function computeTaps(start, stop, sourceLength, count, interpolation) {
  const step = (stop - start) / count;
  const isArea = interpolation === "area";
  const isAveraged = isArea && step >= 1;
  const kernel = KERNELS[isArea ? "bilinear" : interpolation];
  const kernelScale = Math.max(1, step);
  const radius = isAveraged ? step / 2 : kernel.support * kernelScale;
  const [min, max] = isArea ? [start, stop] : [0, sourceLength];
  return Array.from({ length: count }, (_, index) => {
    const center = start + (index + 0.5) * step;
    const first = Math.max(min, Math.floor(center - radius));
    const weights = new Float64Array(Math.min(max, Math.ceil(center + radius)) - first).map((_, tap) => {
      const pixel = first + tap;
      if (isAveraged) return Math.min(pixel + 1, center + radius) - Math.max(pixel, center - radius);
      const distance = Math.abs(pixel + 0.5 - center) / kernelScale;
      return distance < kernel.support ? kernel.evaluate(distance) : 0;
    });
    const total = weights.reduce((sum, weight) => sum + weight);
    return { first, weights: weights.map((weight) => weight / total) };
  });
}
