// The demo page: the photo, the camera and the controls.
import { readFrame } from "./camera.js";
import { setText, toggleLanguage, translatePage } from "./messages.js";
import { openModel } from "./model.js";
import { createCutout, drawOverlay, getClassColor, limitSize, readPixels } from "./rendering.js";
import { Task } from "./tasks.js";

const MAX_PHOTO_SIDE = 4096; // iOS allows no canvas above 4096 × 4096 pixels.
const CAMERA_MASK_SIDE = 400;
const MAX_LISTED_CLASSES = 5;

const elements = Object.fromEntries([...document.querySelectorAll("[id]")].map((x) => [x.id, x]));
translatePage();
const { info, artifacts } = await (await fetch("config.json")).json();
const task = new Task(info);

let model = null;
let photo = null; // {name, image, mask}
let cameraStream = null;
let queue = Promise.resolve();

/** Runs actions one at a time, so that no result is drawn for a model or a photo that was replaced. */
function enqueue(action) {
  queue = queue.then(action).catch((error) => {
    stopCamera();
    elements.status.hidden = true;
    showError("modelFailed", error.message);
  });
  return queue;
}

function showError(...message) {
  elements.error.hidden = message.length === 0;
  if (message.length) setText(elements.error, ...message);
}

function showStatus(key) {
  elements.status.hidden = false;
  setText(elements.status, key);
}

function showSource(id) {
  for (const name of ["placeholder", "video", "photo"]) elements[name].hidden = name !== id;
  elements.overlay.hidden = elements.timing.hidden = elements.save.disabled = true;
  elements.classes.replaceChildren();
}

async function loadSelectedModel() {
  showError();
  showStatus("loading");
  model?.worker.terminate();
  model = null;
  model = await openModel(artifacts[elements.artifact.selectedIndex], elements.backend.value, task);
  if (model.warning) {
    elements.backend.value = "wasm";
    showError(...model.warning);
  }
  showStatus("ready");
  if (photo) await processPhoto();
}

/** Predicts on the image that `readImage` resolves to, and shows the result and the time. */
async function processImage(readImage, maskSize) {
  const start = performance.now();
  let modelMs = 0;
  const runModel = async (input) => {
    const modelStart = performance.now();
    const output = await model.worker.call("runModel", input);
    modelMs += performance.now() - modelStart;
    return output;
  };
  const result = await task.predict(await readImage(), runModel, maskSize);
  if (result.scores) showScores(result.scores);
  else showMask(result);
  const totalMs = performance.now() - start;
  setText(elements.timing, "timing", ...[totalMs, modelMs, totalMs - modelMs].map((x) => x.toFixed(1)), model.backendUsed);
  elements.timing.hidden = false;
  return result;
}

function showScores(scores) {
  showStatus("topClasses");
  showClasses(scores, false);
}

function showMask(result) {
  const pixelCounts = drawOverlay(elements.overlay, result);
  const isEmpty = pixelCounts.length === 0;
  elements.overlay.hidden = false;
  elements.save.disabled = isEmpty;
  if (info.tongue) return showStatus(isEmpty ? "noTongue" : "tongueFound");
  showStatus(isEmpty ? "noRegions" : "regionsFound");
  showClasses(pixelCounts.map((count) => count / result.mask.length), true);
}

function showClasses(fractions, hasColors) {
  const indices = [...fractions.keys()].filter((index) => fractions[index] > 0);
  elements.classes.replaceChildren();
  for (const index of indices.sort((a, b) => fractions[b] - fractions[a]).slice(0, MAX_LISTED_CLASSES)) {
    const row = elements.classes.insertRow();
    const labelCell = row.insertCell();
    if (hasColors) {
      const swatch = labelCell.appendChild(document.createElement("span"));
      swatch.className = "swatch";
      swatch.style.background = getClassColor(index);
    }
    labelCell.append(info.labels[index] ?? String(index));
    row.insertCell().textContent = `${(100 * fractions[index]).toFixed(1)}%`;
  }
}

async function processPhoto() {
  if (model) photo.mask = (await processImage(() => photo.image)).mask;
}

async function showPhoto(name, source, size) {
  photo = { name, image: readPixels(elements.photo, source, limitSize(size, MAX_PHOTO_SIDE)) };
  stopCamera();
  showSource("photo");
  await processPhoto();
}

async function openFile(file) {
  const bitmap = await createImageBitmap(file).catch(() => null); // This applies the EXIF orientation.
  if (!bitmap) return showError("notAPhoto", file.name);
  if (model) showError();
  await showPhoto(file.name.replace(/\.[^.]*$/, ""), bitmap, [bitmap.width, bitmap.height]);
  bitmap.close();
}

async function startCamera() {
  if (!navigator.mediaDevices) return showError("cameraInsecure");
  elements.camera.disabled = true;
  try {
    const stream = await navigator.mediaDevices.getUserMedia({
      video: { facingMode: info.tongue ? "user" : "environment" },
    });
    elements.video.srcObject = cameraStream = stream;
    await elements.video.play();
    enqueue(() => {
      if (stream !== cameraStream || !model) return stopCamera();
      photo = null;
      showError();
      showSource("video");
      setText(elements.camera, "stopCamera");
      processFrames(stream);
    });
  } catch (error) {
    stopCamera();
    showError(error.name === "NotAllowedError" ? "cameraDenied" : "cameraUnavailable", error.name);
  } finally {
    elements.camera.disabled = false;
  }
}

function getVideoSize() {
  return [elements.video.videoWidth, elements.video.videoHeight];
}

async function processFrames(stream) {
  while (stream === cameraStream) {
    await new Promise((resolve) => elements.video.requestVideoFrameCallback(resolve));
    await enqueue(async () => {
      if (stream !== cameraStream) return;
      const readImage = () => readFrame(elements.video, task.computeResizedSize(getVideoSize()));
      await processImage(readImage, limitSize(getVideoSize(), CAMERA_MASK_SIDE));
    });
  }
}

function stopCamera() {
  for (const track of cameraStream?.getTracks() ?? []) track.stop();
  cameraStream = null;
  setText(elements.camera, "startCamera");
}

async function captureFrame() {
  if (cameraStream) await showPhoto("camera", elements.video, getVideoSize());
}

async function saveCutout() {
  await captureFrame();
  if (elements.save.disabled) return;
  const href = URL.createObjectURL(await createCutout(photo.image, photo.mask));
  Object.assign(document.createElement("a"), { href, download: `${photo.name}-cutout.png` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

document.title = elements.name.textContent = info.name;
elements.artifact.append(...artifacts.map(({ file }) => new Option(file)));
elements.save.hidden = info.task === "classification";
elements.language.onclick = toggleLanguage;
elements.choose.onclick = () => elements.file.click();
elements.camera.onclick = () => (cameraStream ? enqueue(captureFrame) : startCamera());
elements.save.onclick = () => enqueue(saveCutout);
elements.artifact.onchange = elements.backend.onchange = () => enqueue(loadSelectedModel);
elements.file.onchange = () => {
  const [file] = elements.file.files;
  elements.file.value = ""; // Otherwise choosing the same file again fires no event.
  if (file) enqueue(() => openFile(file));
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  const [file] = event.dataTransfer.files;
  if (file) enqueue(() => openFile(file));
};
enqueue(loadSelectedModel);
