// Sends Python's summary requests through dsh's LLM service, with dsh's route and credentials.
import { dsh } from './host-exports.js'

export class Summarizer {
  #abortControllers = new Map() // of the requests in flight, by session id

  constructor(ctx, client) {
    Object.assign(this, { ctx, client })
    ctx.effect(() => () => this.abortAllRequests())
  }

  /** Returns `{ window }` for the summary model. The value is undefined if dsh does not know it. */
  async resolveContextWindow({ session: sessionId, provider, model }) {
    try {
      provider ??= this.client.getRoute(this.ctx.sessions.get(sessionId)).provider
      const modelInfo = await this.ctx.llm.resolveModelInfo(provider, model)
      return { window: modelInfo.context?.contextWindow }
    } catch {
      return {}
    }
  }

  /** Never rejects: an error is returned in `finish`, as in dsh's own stream. */
  async generateSummary(params) {
    const sessionId = params.session
    const session = this.ctx.sessions.get(sessionId)
    const state = session ? this.client.getState(session) : {}
    const controller = new AbortController()
    this.abortRequest(sessionId) // Python awaits only a session's latest request
    this.#abortControllers.set(sessionId, controller)
    state.activeSummaryCount += 1
    try {
      const request = await this.#buildRequest(session, state, params, controller.signal)
      const response = new dsh.BlockAssembler()
      for await (const chunk of this.ctx.llm.stream(request)) response.push(chunk)
      return { finish: response.finish, blocks: response.blocks(), usage: response.usage }
    } catch (error) {
      return { finish: { kind: 'error', failure: { code: error.code ?? error.name, message: error.message } } }
    } finally {
      state.activeSummaryCount -= 1
      state.lastSummaryEndTime = Date.now()
      if (this.#abortControllers.get(sessionId) === controller) this.#abortControllers.delete(sessionId)
    }
  }

  abortRequest(sessionId) {
    this.#abortControllers.get(sessionId)?.abort()
  }

  abortAllRequests() {
    this.#abortControllers.forEach((controller) => controller.abort())
  }

  /** Repeats the conversation's last request, including its tools, to hit the provider's cache. */
  async #buildRequest(session, state, params, signal) {
    const { model, maxTokens, thinks: usesReasoning, isBare: omitsTools } = params
    const header = session.requestHeader()
    const route = this.client.getRoute(session)
    const provider = params.provider ?? route.provider
    const { reasoning } = await this.ctx.llm.resolveModelInfo(provider, model, signal)
    const requestedEffort = usesReasoning ? model === route.model && route.reasoningEffort : 'off'
    const isEffortSupported = reasoning?.efforts.some(({ id }) => id === requestedEffort)
    const tools = !omitsTools && (header ? header.tools : state.prompt?.tools)
    return {
      provider, model, maxTokens, signal, sessionId: session.id, purpose: 'compaction',
      ...tools?.length && { tools, toolHistory: session.toolHistory() },
      ...isEffortSupported && { reasoningEffort: requestedEffort },
      messages: params.messages.map((item) => resolveMessage(session, item)).filter(Boolean),
    }
  }
}

/** Python sends new content, the `seq` of a logged message, or a `seq` with replacement content. */
function resolveMessage(session, { seq, role, content }) {
  if (role === 'system') return dsh.createSystemMessage(content[0].text)
  if (seq === undefined) return dsh.createUserMessage({ content, source: { kind: 'user' } })
  const message = session.deriveEventMessage(session.eventAt(seq))
  return message && content ? { ...message, content } : message
}
