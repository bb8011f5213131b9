// RPC calls about one session. Each call carries a delta (`news` on the wire): the events that
// Python has not received yet.
import { dirname } from 'node:path'
import { getConfigValues } from './config.js'

const CALL_TIMEOUT_MS = 5000
const FIRST_CALL_TIMEOUT_MS = 15_000 // for a session's first call to a process
const TIMEOUT_MS_PER_TOKEN = 0.01
const TIMEOUT_CHECK_INTERVAL_MS = 250
const MAX_EVENTS_PER_PAGE = 1000 // a long log is sent in pages, so that Python never holds all of it
// Python may request the log three times: after evicting the session or rejecting its snapshot,
// after a deletion, and if the archive is missing.
const MAX_ATTEMPTS = 4

/** The plugin's state for one session, apart from its log. */
class SessionState {
  // What Python has received
  generation // of the process that the next four fields describe
  sentEventCount = 0
  sentTokenCount = 0
  sentPromptJson
  unsentRestore // `{ snapshots, events }`, which replace the events before `sentEventCount`
  pendingPage // the promise of the page in flight

  // Summary requests, which extend a call's timeout
  activeSummaryCount = 0
  lastSummaryEndTime = 0

  // The model and the fixed prompt
  prompt
  route
  selectedModel // `{ provider, model }`, as selected by the user
  lastRequestConfig

  // The current step
  isPlanned // false if the step was left to the stock engine
  failure // the error that caused that
  input // the incoming messages, until the route is final
  maxTokens // the plan's reply limit
  maxTokensOverride // `{ original, lowered }`, if the last request's reply limit was lowered
}

export class SessionClient {
  #states = new WeakMap()

  constructor(ctx, { config, python, notifier, engines }) {
    Object.assign(this, { ctx, config, python, notifier, engines })
  }

  getState(session) {
    if (!this.#states.has(session)) this.#states.set(session, new SessionState())
    return this.#states.get(session)
  }

  /** Before the session's first step in this host, the route is the one recorded in its log. */
  getRoute(session) {
    return this.getState(session).route
      ?? { ...session.requestHeader()?.config, window: session.requestContext()?.contextWindow }
  }

  /** Calls Python with the parameters that every method takes. */
  callMethod(method, params = {}) {
    const root = this.ctx.get('sessionPersistence')?.root
    const config = getConfigValues(this.config)
    return this.python.callMethod(method, { ...params, root, config, language: this.notifier.language })
  }

  /** Calls a method on `agent`'s session. If Python responds with `behind`, resends the whole log. */
  async callSessionMethod(method, agent, params) {
    const state = this.getState(agent.session)
    for (let attempt = 0; attempt < MAX_ATTEMPTS; attempt++) {
      while (state.pendingPage || this.#countUnsentEvents(agent.session) > MAX_EVENTS_PER_PAGE) {
        state.pendingPage ??= this.#sendPage(agent)
        await state.pendingPage
      }
      const response = await this.callMethod(method, { ...params, news: this.#takeDelta(agent) })
      if (!response.behind) return response.value
      resetSentState(state)
    }
    throw new Error(`the Python process is out of sync with the log after ${MAX_ATTEMPTS} attempts`)
  }

  /**
   * Like `callSessionMethod`, for a call that blocks the agent: it rejects when `signal` aborts, and
   * restarts Python on a timeout. The timeout grows with the log. It starts when the last summary
   * request ends, or after `summaryWaitSeconds` if that is earlier.
   */
  async callWithTimeout(method, agent, params, signal) {
    signal.throwIfAborted()
    const state = this.getState(agent.session)
    const startTime = Date.now()
    const baseTimeoutMs = state.generation === this.python.generation ? CALL_TIMEOUT_MS : FIRST_CALL_TIMEOUT_MS
    const response = this.callSessionMethod(method, agent, params)
    let tokenCount = state.sentTokenCount
    const timeoutTimer = setInterval(() => {
      tokenCount = Math.max(tokenCount, state.sentTokenCount) // a resend resets the state's count
      const timeoutMs = baseTimeoutMs + tokenCount * TIMEOUT_MS_PER_TOKEN
      const summaryDeadline = startTime + 1000 * this.config.summaryWaitSeconds.get()
      const summaryEndTime = state.activeSummaryCount ? Date.now() : state.lastSummaryEndTime
      const timeoutStartTime = Math.max(startTime, Math.min(summaryEndTime, summaryDeadline))
      if (Date.now() > timeoutStartTime + timeoutMs) this.python.handleTimeout(Math.round(timeoutMs / 1000))
    }, TIMEOUT_CHECK_INTERVAL_MS)
    const cancellation = Promise.withResolvers()
    const onAbort = () => cancellation.reject(signal.reason)
    signal.addEventListener('abort', onAbort)
    try {
      return await Promise.race([response, cancellation.promise])
    } finally {
      clearInterval(timeoutTimer)
      signal.removeEventListener('abort', onAbort)
    }
  }

  /** Ignores a `behind` response, because Python repeats it at the call that follows the pages. */
  #sendPage(agent) {
    const state = this.getState(agent.session)
    const delta = this.#takeDelta(agent, state.sentEventCount + MAX_EVENTS_PER_PAGE)
    return this.callMethod('news', { news: delta }).finally(() => { state.pendingPage = undefined })
  }

  /** Starts Python if necessary. A new process has received no events. */
  #countUnsentEvents(session) {
    const state = this.getState(session)
    this.python.start()
    const { generation } = this.python
    if (state.generation !== generation) {
      state.generation = generation
      resetSentState(state, readRestoreData(session))
    }
    return session.seq - state.sentEventCount
  }

  /** Returns the delta of the unsent events before `endSeq`, and marks them as sent. */
  #takeDelta(agent, endSeq = agent.session.seq) {
    const { session } = agent
    const state = this.getState(session)
    const startSeq = state.sentEventCount
    const events = session.snapshotEvents(startSeq, endSeq).filter((event) => event.surfaceOp).map(stripUnusedFields)
    for (const { data } of events) state.sentTokenCount += this.ctx.tokenMeter.estimateMessage(data.message ?? data)
    const restore = state.unsentRestore
    Object.assign(state, { sentEventCount: endSeq, unsentRestore: undefined })

    const prompt = state.prompt ?? { tools: session.requestHeader()?.tools }
    const promptJson = JSON.stringify(prompt)
    const isPromptUnsent = !startSeq || promptJson !== state.sentPromptJson
    state.sentPromptJson = promptJson

    // Only a JSONL store has a directory for each session, whose absence shows a deletion.
    const location = this.ctx.get('sessionPersistence')?.locate?.(session.header)
    return {
      header: session.header,
      from: startSeq,
      until: endSeq,
      events,
      restore,
      store: location?.kind === 'jsonl' ? dirname(location.path) : undefined,
      auto: this.engines.isAutomatic(agent),
      route: this.getRoute(session),
      ...isPromptUnsent && { prompt },
    }
  }
}

/** Makes the next delta start at the last snapshot of `restore`, or else at the first event. */
function resetSentState(state, restore) {
  const { nextSeq = 0, tokenCount = 0 } = restore?.snapshots.at(-1) ?? {}
  Object.assign(state, { sentEventCount: nextSeq, sentTokenCount: tokenCount, sentPromptJson: '', unsentRestore: restore })
}

/**
 * Returns the snapshots that lead to the current checkpoint, oldest first, and the events that the
 * last one lists. Returns undefined if there are none. Python validates them (log_snapshot.py).
 */
function readRestoreData(session) {
  const getSnapshot = (seq) => session.eventAt(seq)?.data.source?.ctxladder?.snapshot
  const isEarlierSeq = (value, seq) => Number.isInteger(value) && value >= 0 && value < seq
  const checkpointSeq = session.surface.nodes.find(getSnapshot)
  if (checkpointSeq === undefined) return
  const { nextSeq, eventSeqs, tokenCount } = getSnapshot(checkpointSeq)
  const isValid = Array.isArray(eventSeqs) && [nextSeq, ...eventSeqs].every((seq) => isEarlierSeq(seq, checkpointSeq))
  if (!isValid || !Number.isInteger(tokenCount)) return
  const snapshots = [getSnapshot(checkpointSeq)]
  for (let seq = checkpointSeq; isEarlierSeq(snapshots.at(-1)?.previousSeq, seq);) {
    seq = snapshots.at(-1).previousSeq
    snapshots.push(getSnapshot(seq))
  }
  return { snapshots: snapshots.reverse(), events: eventSeqs.map((seq) => stripUnusedFields(session.eventAt(seq))) }
}

/** Keeps only the fields that Python reads. */
function stripUnusedFields({ type, seq, time, surfaceOp, data }) {
  return { type, seq, time, surfaceOp, data: type === 'user/message' ? data : { message: data.message, usage: data.usage } }
}
