// The page's side of the worker: it hands over the model and the samples, as they are asked for.

class Recognizer {
  #worker;
  #inbox;
  #stopper = new AbortController();

  /** Starts to load the model, and tells `onProgress` the share that has come. */
  constructor(onProgress) {
    const source = `"use strict"; const SETTINGS = ${JSON.stringify(SETTINGS)};\n${WORKER}`;
    this.#worker = startWorker(source);
    this.#worker.onerror = (event) => this.stop(new Error(event.message ?? "The worker failed."));
    this.#inbox = inboxOf(this.#worker, this.#stopper.signal);
    const total = Object.values(SETTINGS.files).reduce((sum, file) => sum + file.size, 0);
    let loaded = 0;
    this.ready = this.#serve(async ({ part }) => {
      const bytes = await loadPart(part);
      onProgress((loaded += bytes.length) / total);
      this.#worker.postMessage(bytes, [bytes.buffer]);
    });
  }

  get isStopped() {
    return this.#stopper.signal.aborted;
  }

  /** Ends the worker, as nothing else interrupts the model. What waits for it gets `reason`. */
  stop(reason) {
    this.#worker.terminate();
    this.#stopper.abort(reason);
  }

  /** Tells `onProgress` each frame's best symbol so far, and the samples that those stand for. */
  transcribe({ rate, length, read }, onProgress) {
    const path = [];
    this.#worker.postMessage({ rate, length });
    return this.#serve(async (message) => {
      if (message.read) {
        const channels = await read(...message.read);
        this.#worker.postMessage(channels, channels.map((channel) => channel.buffer));
      } else {
        path.splice(message.frame, Infinity, ...message.best);
        onProgress(path, message.samples);
      }
    });
  }

  async #serve(answer) {
    try {
      for (;;) {
        const { value: message } = await this.#inbox.read();
        if (message.error) throw new Error(message.error);
        if (message.done) return;
        await answer(message);
      }
    } catch (error) {
      this.stop(error);
      throw error;
    }
  }
}

function startWorker(source) {
  return new Worker(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
}

/**
 * Returns the bytes in one of the scripts beside the page. A browser keeps a script's text for long
 * after it ran, so a worker of its own runs it. Only from a disk must the page do that itself.
 */
async function loadPart(name) {
  const url = new URL(name, location).href;
  const request = url.startsWith("file:") ? { text: await runPart(url) } : { url };
  const worker = startWorker(`onmessage = ${decodePart}`);
  worker.postMessage(request);
  const { data } = await new Promise((resolve) => (worker.onmessage = worker.onerror = resolve));
  worker.terminate();
  if (data) return data;
  const advice = "Keep all the files of this folder together, and unpack it if it is zipped.";
  throw new Error(`${name} is missing or damaged. ${advice}`);
}

async function runPart(src) {
  const script = Object.assign(document.createElement("script"), { src });
  document.head.append(script);
  await new Promise((resolve) => (script.onload = script.onerror = resolve));
  script.remove();
  const text = self.base64;
  delete self.base64;
  return text;
}

/** Runs in a part's worker, and answers with the bytes or with null. */
function decodePart({ data: { url, text } }) {
  try {
    if (url) importScripts(url);
    const letters = atob(text ?? self.base64); // it throws if there is neither
    const bytes = new Uint8Array(letters.length);
    for (let n = 0; n < bytes.length; n++) bytes[n] = letters.charCodeAt(n);
    postMessage(bytes, [bytes.buffer]);
  } catch {
    postMessage(null);
  }
}
