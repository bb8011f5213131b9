// The hooks that request a plan from Python: before a step, after a failed request, and for /compact.
import { dsh } from './host-exports.js'
import { LocalizedError } from './notifier.js'
import { applyAmendments, applyReplacements, createUserMessages } from './plan-writer.js'

const OUTERMOST = { prepend: true } // so that `next()` returns what all other plugins have decided

function endsWithAssistantMessage(session) {
  return session.eventAt(session.surface.nodes.at(-1))?.type === 'assistant/message'
}

/** `original` is what Python plans for, and `amended` is what dsh appends to the log. */
function createStepInput(messages = []) {
  return { original: [...messages], amended: [] }
}

/** dsh reuses the last request's config, so a reply limit that the plugin lowered must be undone. */
function restoreMaxTokens(requestConfig, override) {
  const { maxTokens, ...otherFields } = requestConfig
  if (!override || maxTokens !== override.lowered) return requestConfig
  return override.original ? { ...otherFields, maxTokens: override.original } : otherFields
}

export class StepHooks {
  constructor(ctx, { client, engines, hostCheck, notifier, routeTracker }) {
    Object.assign(this, { ctx, client, engines, hostCheck, notifier, routeTracker })
    if (hostCheck.failure) return
    ctx.on('system-prompt/assemble', (_, context, next) => this.handlePromptAssembly(context.agent, next), OUTERMOST)
    ctx.on('agent/pre-step', (step, next) => this.handlePreStep(step, next), OUTERMOST)
    ctx.on('agent/request', (step, next) => this.handleRequest(step, next), OUTERMOST)
    ctx.on('agent/request-error', (step, next) => this.handleRequestError(step, next), OUTERMOST)
    ctx.on('agent/turn-stopping', (step) => this.handleTurnEnd(step))
  }

  /** Returns `callback`'s result, or undefined on an error: a listener that threw would end the turn. */
  async catchErrors(agent, signal, callback) {
    try {
      return await callback()
    } catch (error) {
      // A LocalizedError is a failure of the Python process or of a host check, and is already reported.
      if (signal?.aborted || error instanceof LocalizedError) return
      const failure = new LocalizedError('stepFailed', { cause: error })
      this.client.getState(agent.session).failure = failure
      this.notifier.reportProblem(failure, agent.session.id)
    }
  }

  async handlePromptAssembly(agent, next) {
    const assembly = await next()
    if (agent?.session) await this.catchErrors(agent, null, () => this.routeTracker.recordPrompt(agent.session, assembly))
    return assembly
  }

  /** Plans the step for the predicted route, or falls back to the stock engine if that fails. */
  async handlePreStep({ agent, turn, signal }, next) {
    this.engines.recordPreStep(agent)
    const isPluginActive = await this.catchErrors(agent, signal, () => this.engines.wrapEngine(agent))
    const decision = await next()
    const state = this.client.getState(agent.session)
    Object.assign(state, { isPlanned: false, failure: undefined, input: undefined })
    if (!isPluginActive || decision.kind !== 'enter' || signal.aborted) return decision
    if (!this.engines.verifyTrigger(agent)) return decision
    const input = createStepInput(decision.messages)
    state.isPlanned = await this.catchErrors(agent, signal, async () => {
      await this.routeTracker.predictRoute(agent, signal)
      await this.planStep(input, agent, { turn, signal })
      return true
    })
    if (!state.isPlanned) await this.catchErrors(agent, signal, () => this.engines.runStockEngine(agent, signal))
    state.input = input
    return state.isPlanned ? { ...decision, messages: input.amended } : decision
  }

  /** Mutates `input.amended`, which dsh reads only once the route is final, so a second plan applies. */
  async planStep(input, agent, options) {
    const { plan } = await this.requestAndApplyPlan('step', agent, { incoming: input.original }, options)
    // If the model has replied and there is no input, an added message would cause another request.
    if (input.original.length || !endsWithAssistantMessage(agent.session)) {
      input.original.push(...createUserMessages(plan.carried))
    }
    input.amended.splice(0, Infinity, ...applyAmendments(input.original, plan))
  }

  /** The route is final here. Plans again if it was mispredicted, and applies the plan's reply limit. */
  async handleRequest({ agent, turn, signal }, next) {
    const proposedConfig = await next()
    const state = this.client.getState(agent.session)
    const input = state.input ?? createStepInput()
    const requestConfig = restoreMaxTokens(proposedConfig, state.maxTokensOverride)
    Object.assign(state, { lastRequestConfig: requestConfig, maxTokensOverride: undefined, input: undefined })
    if (!state.isPlanned) return requestConfig
    await this.catchErrors(agent, signal, async () => {
      const hasRouteChanged = await this.routeTracker.updateRoute(agent.session, requestConfig, signal)
      if (hasRouteChanged) await this.planStep(input, agent, { turn, signal })
    })
    const lowersMaxTokens = state.maxTokens < state.route.maxTokens // false if either is undefined
    if (!lowersMaxTokens) return requestConfig
    state.maxTokensOverride = { original: requestConfig.maxTokens, lowered: state.maxTokens }
    return { ...requestConfig, maxTokens: state.maxTokens }
  }

  /** Retries the request if Python's plan has compacted the context or lowered the reply limit. */
  async handleRequestError({ agent, turn, failure, signal }, next) {
    const isRecovered = await this.catchErrors(agent, signal, async () => {
      if (!this.engines.wrapEngine(agent)) return false
      const state = this.client.getState(agent.session)
      const previousMaxTokens = state.maxTokens
      const { plan, result } = await this.requestAndApplyPlan('recover', agent, { failure }, { turn, signal })
      const messages = plan ? createUserMessages([...plan.carried, ...plan.notes]) : []
      for (const message of messages) agent.session.append('user/message', message, { surfaceOp: 'append' })
      return result || state.maxTokens < previousMaxTokens
    })
    return isRecovered ? { kind: 'retry' } : next()
  }

  /** No step follows a turn's last reply, so this call archives it. */
  async handleTurnEnd({ agent, signal }) {
    if (!this.client.getState(agent.session).isPlanned) return
    await this.catchErrors(agent, signal, () => this.client.callWithTimeout('finish', agent, {}, signal))
  }

  async compactNow(stockCompactNow, agent, signal, commandId) {
    const params = { focus: this.engines.focusByCommandId.get(commandId) ?? '' }
    await this.routeTracker.refreshIdleRoute(agent)
    const outcome = await this.planWhileIdle('compact', agent, signal, commandId, params)
    return outcome ? outcome.result ?? null : stockCompactNow(agent, signal, commandId)
  }

  /** Applies a plan between turns. Resolves to undefined if planning fails, and rejects if `agent` is busy. */
  planWhileIdle(method, agent, callerSignal, commandId, params = {}) {
    const runTask = async (maintenanceSignal) => {
      const signal = AbortSignal.any([maintenanceSignal, callerSignal])
      const options = { turn: null, signal, commandId }
      const outcome = await this.catchErrors(agent, signal, () => this.requestAndApplyPlan(method, agent, params, options))
      await this.ctx.sessions.flush(agent.session)
      if (!outcome && signal.aborted) throw new dsh.ManualCompactionError('cancelled', 'the compaction was cancelled')
      return outcome
    }
    try {
      return agent.runMaintenance(runTask)
    } catch (cause) {
      return Promise.reject(new dsh.ManualCompactionError('busy', 'the agent is not idle', { cause }))
    }
  }

  /** Returns `{ plan, result }`, with the result of `applyReplacements`, or `{}` if there is no plan. */
  async requestAndApplyPlan(method, agent, params, { turn, signal, commandId }) {
    const { session } = agent
    const plan = await this.client.callWithTimeout(method, agent, params, signal)
    if (!plan) return {}
    this.notifier.reportNotices(plan.notices, session.id)
    this.client.getState(session).maxTokens = plan.maxTokens ?? undefined
    const options = { turn, route: this.client.getRoute(session), commandId }
    await this.hostCheck.checkReplacements(session, plan.replacements, options)
    const result = applyReplacements(this.ctx.tokenMeter, session, plan.replacements, options)
    return { plan, result }
  }
}
