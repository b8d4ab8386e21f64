// The page's text in English and Chinese. {0}, {1} and so on are arguments.
const MESSAGES = {
  otherLanguage: ["中文", "English"],
  placeholder: ["Choose a photo, drop one here, or use the camera.", "选择照片、把照片拖到这里，或使用相机。"],
  choosePhoto: ["Choose a photo", "选择照片"],
  startCamera: ["Use the camera", "使用相机"],
  stopCamera: ["Capture", "拍照"],
  saveCutout: ["Save the cut-out", "保存抠图"],
  privacy: ["The model runs in this browser. Photos never leave it.", "模型在本浏览器中运行，照片不会上传。"],
  loading: ["Loading the model…", "正在加载模型…"],
  ready: ["Ready.", "已就绪。"],
  tongueFound: ["Tongue found.", "已找到舌头。"],
  noTongue: ["No tongue found.", "未找到舌头。"],
  regionsFound: ["Share of the image, by class:", "各类别所占面积："],
  noRegions: ["Only background found.", "只检测到背景。"],
  topClasses: ["Most likely classes:", "最可能的类别："],
  timing: [
    "{0} ms per frame: model {1} ms, page {2} ms ({3})",
    "每帧 {0} 毫秒：模型 {1} 毫秒，页面 {2} 毫秒（{3}）",
  ],
  notAPhoto: [
    "{0} is not a photo that this browser can read. Choose a JPEG, PNG or WebP file.",
    "此浏览器无法把 {0} 当作照片读取。请选择 JPEG、PNG 或 WebP 文件。",
  ],
  cameraDenied: [
    "Camera access was refused. Allow it in the browser's site settings, or choose a photo.",
    "相机权限被拒绝。请在浏览器的网站设置中允许使用相机，或改为选择照片。",
  ],
  cameraInsecure: [
    "The camera needs HTTPS or localhost. Choose a photo instead.",
    "相机需要 HTTPS 或 localhost。请改为选择照片。",
  ],
  cameraUnavailable: [
    "No camera is available, or another app is using it ({0}).",
    "没有可用的相机，或相机正被其他应用占用（{0}）。",
  ],
  noWebGpu: ["This browser has no WebGPU, so the model runs on the CPU.", "此浏览器不支持 WebGPU，模型将在 CPU 上运行。"],
  webGpuFailed: [
    "The model does not run correctly on this GPU, so it runs on the CPU ({0}).",
    "模型在此 GPU 上无法正确运行，已改用 CPU（{0}）。",
  ],
  modelFailed: ["The model cannot run in this browser: {0}", "模型无法在此浏览器中运行：{0}"],
};

const argumentsByElement = new WeakMap();
let isChinese = navigator.language.toLowerCase().startsWith("zh");

/** Shows a message in an element, and keeps it translated. */
export function setText(element, key, ...args) {
  element.dataset.text = key;
  argumentsByElement.set(element, args);
  element.textContent = MESSAGES[key][Number(isChinese)].replace(/\{(\d)\}/g, (_, index) => args[index]);
}

export function translatePage() {
  document.documentElement.lang = isChinese ? "zh-Hans" : "en";
  for (const element of document.querySelectorAll("[data-text]")) {
    setText(element, element.dataset.text, ...(argumentsByElement.get(element) ?? []));
  }
}

export function toggleLanguage() {
  isChinese = !isChinese;
  translatePage();
}
