// The page's side of the worker: it hands over the model and the samples, as they are asked for.

class Recognizer {
  #worker;
  #inbox;
  #stopper = new AbortController();

  /** Starts to load the model, and tells `onProgress` the share that has come. */
  constructor(onProgress) {
    const source = `"use strict"; const SETTINGS = ${JSON.stringify(SETTINGS)};\n${WORKER}`;
    this.#worker = new Worker(URL.createObjectURL(new Blob([source], { type: "text/javascript" })));
    this.#worker.onerror = (event) => this.stop(new Error(event.message ?? "The worker failed."));
    this.#inbox = inboxOf(this.#worker, this.#stopper.signal);
    const total = Object.values(SETTINGS.files).reduce((sum, file) => sum + file.size, 0);
    let loaded = 0;
    this.ready = this.#serve(async ({ part }) => {
      const text = await loadPart(part);
      this.#worker.postMessage(text);
      onProgress(Math.min((loaded += 0.75 * text.length) / total, 1));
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

/** Returns the base64 in one of the scripts beside the page. */
function loadPart(name) {
  return new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: name });
    script.onload = script.onerror = () => {
      const advice = "Keep all the files of this folder together, and unpack it if it is zipped.";
      if (script.base64) resolve(script.base64);
      else reject(new Error(`${name} is missing or damaged. ${advice}`));
      delete script.base64;
      script.remove();
    };
    document.head.append(script);
  });
}
