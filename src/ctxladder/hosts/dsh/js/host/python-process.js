// The Python child process: restart with exponential backoff, and RPC in both directions, as JSON
// lines on its standard input and output.
import { spawn } from 'node:child_process'
import { homedir } from 'node:os'
import { generated, readGenerated } from './generated.js'
import { LocalizedError } from './notifier.js'

const INITIAL_BACKOFF_MS = 500
const MAX_BACKOFF_MS = 60_000
const BACKOFF_RESET_UPTIME_MS = 60_000
const EXIT_TIMEOUT_MS = 500
// The variables that Python needs to start and to find the user's data directory. API keys are excluded.
const INHERITED_VARIABLE_PATTERN = new RegExp(
  '^(PATH|HOME|USERPROFILE|(LOCAL)?APPDATA|SYSTEMROOT|TE?MP|TMPDIR|TZ|LANG|LC_\\w+|XDG_DATA_HOME'
  + `|PYTHON(PATH|HOME|USERBASE)|(DY)?LD_LIBRARY_PATH|${generated.archiveVariable})$`, 'i')

export class PythonProcess {
  failure // the error that stopped the process, until a new one has started successfully
  generation = 0 // incremented at each start, because a new process has no session state
  #child
  #pendingCalls = new Map() // by request id
  #lastRequestId = 0
  #backoffMs = INITIAL_BACKOFF_MS
  #restartTimer

  /** `requestHandlers` maps the methods that Python calls to async functions, which must not reject. */
  constructor({ requestHandlers, onFailure }) {
    Object.assign(this, { requestHandlers, onFailure })
  }

  get isRunning() {
    return Boolean(this.#child)
  }

  /** Does nothing if the process is running, or if a restart is scheduled. */
  start() {
    if (this.#child || this.#restartTimer) return
    const python = readInterpreterPath()
    const startTime = Date.now()
    const env = Object.fromEntries(Object.entries(process.env).filter(([name]) => INHERITED_VARIABLE_PATTERN.test(name)))
    const options = { env, cwd: homedir(), stdio: ['pipe', 'pipe', 'inherit'], windowsHide: true }
    const child = spawn(python, ['-P', '-m', 'ctxladder.hosts.dsh.child'], options)
    this.#child = child
    this.generation += 1
    child.stdin.on('error', () => {}) // a broken pipe is handled by the exit listener
    child.on('error', () => this.#handleFailure(child, new LocalizedError('pythonUnavailable', { python })))
    child.on('exit', (code, signal) => {
      if (Date.now() - startTime > BACKOFF_RESET_UPTIME_MS) this.#backoffMs = INITIAL_BACKOFF_MS
      const isStartupFailure = code && !child.hasSentVersion
      this.#handleFailure(child, isStartupFailure
        ? new LocalizedError('pythonUnavailable', { python })
        : new LocalizedError('processStopped', { cause: signal ?? code }))
    })
    readLines(child.stdout, (line) => {
      // A line that is no JSON object was printed during Python's startup.
      if (line.startsWith('{"') && child === this.#child) this.#handleMessage(child, JSON.parse(line))
    })
  }

  /** Closes Python's input, at which it exits, as it also does when the host is killed. */
  async stop() {
    const child = this.#child
    clearTimeout(this.#restartTimer)
    this.#restartTimer = undefined
    this.failure = undefined
    this.#detachChild(new LocalizedError('switchedOff'))
    if (!child?.pid) return
    const killTimer = setTimeout(() => child.kill('SIGKILL'), EXIT_TIMEOUT_MS)
    await new Promise((resolve) => child.once('exit', resolve).stdin.end())
    clearTimeout(killTimer)
  }

  /** Resolves to Python's result. Rejects with `failure` while a restart is pending. */
  callMethod(method, params) {
    this.start()
    return new Promise((resolve, reject) => {
      if (!this.#child) return reject(this.failure)
      const id = ++this.#lastRequestId
      this.#pendingCalls.set(id, { resolve, reject })
      writeMessage(this.#child, { id, method, params })
    })
  }

  /** Kills a process that has not responded within `seconds`, and schedules a restart. */
  handleTimeout(seconds) {
    const cause = new LocalizedError('processTimeout', { seconds })
    this.#handleFailure(this.#child, new LocalizedError('processStopped', { cause }))
  }

  /** A message is the version handshake, a request, or the response to a pending call. */
  #handleMessage(child, { version, id, method, params, result, error }) {
    if (version) {
      child.hasSentVersion = true
      if (version === generated.version) this.failure = undefined
      else this.#handleFailure(child, new LocalizedError('versionMismatch', { bundle: generated.version, found: version }))
    } else if (method) {
      this.requestHandlers[method](params).then((value) => writeMessage(child, { id, result: value }))
    } else {
      const { resolve, reject } = this.#pendingCalls.get(id)
      this.#pendingCalls.delete(id)
      if (error === undefined) resolve(result)
      else reject(new Error(error))
    }
  }

  #handleFailure(child, error) {
    if (!child || child !== this.#child) return
    child.kill('SIGKILL')
    this.#detachChild(error)
    this.failure = error
    this.onFailure(error)
    this.#restartTimer = setTimeout(() => {
      this.#restartTimer = undefined
      this.start()
    }, this.#backoffMs).unref()
    this.#backoffMs = Math.min(2 * this.#backoffMs, MAX_BACKOFF_MS)
  }

  /** Stops using the current process, and rejects its pending calls with `error`. */
  #detachChild(error) {
    this.#child = undefined
    for (const { reject } of this.#pendingCalls.values()) reject(error)
    this.#pendingCalls.clear()
  }
}

/** Reads the file again, because a reinstall may have corrected the path since the host started. */
function readInterpreterPath() {
  try {
    return readGenerated().python
  } catch {
    return generated.python
  }
}

function writeMessage(child, message) {
  child.stdin.write(JSON.stringify(message) + '\n')
}

/** Calls `onLine` with each complete line of `stream`. */
function readLines(stream, onLine) {
  let incompleteLine = ''
  stream.setEncoding('utf8').on('data', (chunk) => {
    const lines = chunk.split('\n')
    lines[0] = incompleteLine + lines[0]
    incompleteLine = lines.pop()
    for (const line of lines) onLine(line)
  })
}
