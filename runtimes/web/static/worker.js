// A classic worker that serves the exports of the module named by ?module=.
// LiteRT.js loads its WebAssembly glue with importScripts, which module workers lack.
const modulePromise = import(`./${new URL(location).searchParams.get("module").replace(/\W/g, "")}.js`);

onmessage = async ({ data: { name, args }, ports: [port] }) => {
  try {
    port.postMessage({ value: await (await modulePromise)[name](...args) });
  } catch (error) {
    port.postMessage({ error: String(error?.message ?? error) });
  }
};
