// Tracks each session's route (provider, model and the model's limits) and its fixed prompt.
import { dsh } from './host-exports.js'

function isSameModel(first, second) {
  return first?.provider === second?.provider && first?.model === second?.model
}

export class RouteTracker {
  constructor(ctx, client, notifier) {
    Object.assign(this, { ctx, client, notifier })
  }

  /** dsh assembles the prompt just before each step, for the model that the user has selected. */
  recordPrompt(session, assembly) {
    const state = this.client.getState(session)
    const { provider, model } = assembly.variables
    state.prompt = { system: dsh.renderPrompt(assembly), tools: assembly.tools }
    if (model && !isSameModel(state.selectedModel, { provider, model })) {
      Object.assign(state, { selectedModel: { provider, model }, lastRequestConfig: undefined })
    }
  }

  /** Assumes the last request's route, unless the user has since selected another model. */
  async predictRoute(agent, signal) {
    const state = this.client.getState(agent.session)
    await this.updateRoute(agent.session, state.lastRequestConfig ?? { ...agent.options, ...state.selectedModel }, signal)
  }

  /**
   * Between turns, makes the route that of the next request: the model that the user has picked,
   * or else the last request's. Never rejects; the step reports an unknown model.
   */
  async refreshIdleRoute(agent) {
    if (agent.status !== 'idle') return
    const { session } = agent
    const state = this.client.getState(session)
    try {
      const pickedModel = this.ctx.get('sessionProjections')?.stateOf(session, 'modelSelection')?.pending
      if (state.route && (!pickedModel || isSameModel(pickedModel, state.route))) return
      const hadRoute = Boolean(state.route)
      await this.updateRoute(session, pickedModel ?? session.requestHeader()?.config ?? agent.options)
      if (!hadRoute) return
      state.failure = undefined // it concerned the previous model
      this.notifier.removeProblems((problem) => problem.sessionId === session.id && problem.isCondition)
    } catch (error) {
      this.ctx.logger.warn(error.message)
    }
  }

  /** Returns the fixed prompt of `agent`. Before its first request, dsh must assemble one. */
  async resolvePrompt(agent) {
    const { session } = agent
    const state = this.client.getState(session)
    if (!state.prompt && agent.status === 'idle') {
      // The plugin's own hook records the result.
      await this.ctx.get('systemPrompt')?.assemble({ agent, scope: agent }).catch((error) => this.ctx.logger.warn(error.message))
    }
    return state.prompt
  }

  /** Returns whether the model or the reply limit has changed, which invalidates the step's plan. */
  async updateRoute(session, { provider, model, maxTokens, reasoningEffort }, signal) {
    const state = this.client.getState(session)
    const previousRoute = state.route
    const modelInfo = await this.ctx.llm.resolveModelInfo(provider, model, signal)
    state.route = {
      provider,
      model,
      window: modelInfo.context?.contextWindow,
      maxTokens: maxTokens ?? modelInfo.defaultMaxTokens,
      reasoningEffort: reasoningEffort ?? modelInfo.reasoning?.defaultEffort,
      promptsAccumulate: modelInfo.systemPromptUpdate === 'in-history',
    }
    return !isSameModel(previousRoute, state.route) || previousRoute.maxTokens !== state.route.maxTokens
  }
}
