/** Calls the exported functions of a module in a Web Worker, which keeps the page responsive. */
export class WorkerClient {
  #worker;
  #pendingRejects = new Set();

  constructor(moduleName) {
    this.#worker = new Worker(new URL(`worker.js?module=${moduleName}`, import.meta.url));
    this.#worker.onerror = (event) => this.#rejectPending(event.message ?? "the worker did not start");
  }

  call(name, ...args) {
    const { port1, port2 } = new MessageChannel();
    return new Promise((resolve, reject) => {
      this.#pendingRejects.add(reject);
      port1.onmessage = ({ data }) => {
        port1.close();
        this.#pendingRejects.delete(reject);
        if ("error" in data) reject(new Error(data.error));
        else resolve(data.value);
      };
      this.#worker.postMessage({ name, args }, [port2]);
    });
  }

  terminate() {
    this.#worker.terminate();
    this.#rejectPending("the worker was stopped");
  }

  #rejectPending(message) {
    for (const reject of this.#pendingRejects) reject(new Error(message));
    this.#pendingRejects.clear();
  }
}
