// Runs asynchronous tasks one at a time, in the order of the user's input.

export class TaskQueue {
  /** @type {Promise<unknown>} */
  #lastTask = Promise.resolve();

  /**
   * Runs `task` when all earlier tasks have settled.
   * @template T
   * @param {() => T | Promise<T>} task
   */
  run(task) {
    const result = this.#lastTask.then(task);
    this.#lastTask = result.catch(() => {});
    return result;
  }
}
