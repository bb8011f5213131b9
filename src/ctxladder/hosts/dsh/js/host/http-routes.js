// The HTTP routes of the web UI, under /api/ctxladder/. dsh authenticates every route that is
// registered with `connection.fetch`.
import { generated } from './generated.js'
import { LocalizedError } from './notifier.js'

const FORWARDED_METHODS = ['part', 'loss', 'search', 'original', 'pin', 'unpin', 'restore']

export function registerHttpRoutes(ctx, { config, python, client, engines, hostCheck, routeTracker, stepHooks, notifier, updateRegistrations }) {
  async function resolveAgent(sessionId) {
    if (!config.enabled.get()) throw new LocalizedError('switchedOff')
    if (hostCheck.failure) throw hostCheck.failure
    const agent = ctx.get('agents').get(sessionId) ?? (await ctx.get('sessionController').resolveAgent(sessionId)).agent
    if (!agent) throw new LocalizedError('notOpen')
    engines.requireEngine(agent)
    await routeTracker.refreshIdleRoute(agent)
    return agent
  }

  /** Returns the route, fixed prompt and directory of a new conversation. Picking a model sets that route. */
  async function describeNewConversation() {
    if (hostCheck.failure) throw hostCheck.failure
    const { provider, model } = ctx.get('agentDefaultModel')?.currentSelection() ?? {}
    const modelInfo = await ctx.llm.resolveModelInfo(provider, model).catch(() => ({}))
    const route = { model, window: modelInfo.context?.contextWindow, maxTokens: modelInfo.defaultMaxTokens }
    const agent = ctx.get('agents').list().findLast((each) => !each.session.header.delegationDepth && engines.getEngine(each))
    return { route, prompt: agent && await routeTracker.resolvePrompt(agent), cwd: agent?.session.header.cwd }
  }

  /** Without `sessionId`, lists the problems of all sessions. */
  function listProblems(sessionId) {
    return notifier.problems
      .filter((problem) => !sessionId || problem.sessionId === sessionId)
      .map(({ text, time }) => ({ text: text[notifier.language], time }))
  }

  /** Returns why `agent`'s latest step fell back to the stock engine, if it did. */
  function describeFailure(agent) {
    const failure = agent && (engines.getFailure(agent) ?? client.getState(agent.session).failure)
    return failure && notifier.formatError(failure)
  }

  function listPresetWarnings() {
    const agentsWithoutEngine = ctx.get('agents').list().filter((agent) => !engines.getEngine(agent))
    const presets = new Set(agentsWithoutEngine.map((agent) => ctx.get('agentPresets')?.composedPreset(agent.ctx)))
    return [...presets].map((preset) => notifier.formatMessage('presetWithoutEngine', { preset: preset ?? '?' }))
  }

  function listHostWarnings() {
    const versions = { version: hostCheck.version ?? '?', tested: generated.testedHostVersion }
    return hostCheck.isTested ? [] : [notifier.formatMessage('hostUntested', versions)]
  }

  async function getStatus() {
    const pythonStatus = await describeNewConversation().then((params) => client.callMethod('status', params))
      .catch((error) => ({ trouble: notifier.formatError(error) }))
    for (const conversation of pythonStatus.conversations ?? []) {
      const session = ctx.sessions.get(conversation.id)
      const hostTitle = session && ctx.get('sessionTitle')?.get(session)?.title
      conversation.title = hostTitle || conversation.title
    }
    return {
      enabled: config.enabled.get(),
      mode: config.mode.get(),
      running: !python.failure && !hostCheck.failure,
      hostVersion: hostCheck.version,
      failure: ctx.get('agents').list().map(describeFailure).find(Boolean),
      ...pythonStatus,
      warnings: [...pythonStatus.warnings ?? [], ...listPresetWarnings(), ...listHostWarnings()],
      problems: listProblems(),
    }
  }

  async function forwardRequest(method, { session: sessionId, ...params }) {
    return client.callSessionMethod(method, await resolveAgent(sessionId), params)
  }

  async function getMeter(body) {
    return { ...await forwardRequest('meter', body), failure: describeFailure(ctx.get('agents').get(body.session)) }
  }

  async function getOverview(body) {
    const overview = await forwardRequest('overview', body)
    return { ...overview, failure: describeFailure(ctx.get('agents').get(body.session)), problems: listProblems(body.session) }
  }

  async function previewSettings({ staged }) {
    return client.callMethod('preview', { staged, ...await describeNewConversation() })
  }

  /** Forgets `body.reference` or `body.text`, and returns Python's `{ removed, remaining }`. */
  async function forgetContent(body, signal) {
    const report = await forwardRequest('forget', body)
    if (body.dryRun) return report
    // Remove it from the model's context now. If the agent is busy, its next step does that.
    await stepHooks.planWhileIdle('settle', await resolveAgent(body.session), signal).catch(() => {})
    return report
  }

  async function compactSession({ session: sessionId }, signal) {
    const agent = await resolveAgent(sessionId)
    try {
      return { slept: Boolean(await engines.getEngine(agent).compactNow(agent, signal)) }
    } catch (error) {
      throw error.code === 'busy' ? new LocalizedError('busy') : error
    }
  }

  const postHandlers = {
    ...Object.fromEntries(FORWARDED_METHODS.map((method) => [method, (body) => forwardRequest(method, body)])),
    meter: getMeter,
    overview: getOverview,
    preview: previewSettings,
    forget: forgetContent,
    sleep: compactSession,
  }

  function createRoute(name, method, handler) {
    return {
      path: `/api/ctxladder/${name}`,
      methods: [method],
      requestBody: 'buffered',
      async fetch(request) {
        const headers = { 'cache-control': 'no-store' }
        notifier.browserLanguage = new URL(request.url).searchParams.get('language') ?? notifier.browserLanguage
        updateRegistrations() // command descriptions follow the language
        try {
          const body = method === 'POST' ? await request.json() : undefined
          return Response.json(await handler(body, request.signal) ?? {}, { headers })
        } catch (error) {
          const status = error instanceof LocalizedError ? 409 : 400
          return Response.json({ error: notifier.formatError(error), key: error.key }, { status, headers })
        }
      },
    }
  }

  ctx.inject(['connection'], ({ connection }) => {
    connection.fetch.register(createRoute('status', 'GET', getStatus))
    for (const [name, handler] of Object.entries(postHandlers)) connection.fetch.register(createRoute(name, 'POST', handler))
  })
}
