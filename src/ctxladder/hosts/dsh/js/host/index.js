// The plugin's entry point in the dsh process. It connects dsh to one Python child process,
// which makes every compaction decision.
import { getConfigValues } from './config.js'
import { EngineRegistry } from './engine-registry.js'
import { HostCheck } from './host-check.js'
import { registerHttpRoutes } from './http-routes.js'
import { Notifier } from './notifier.js'
import { PythonProcess } from './python-process.js'
import { registerToolsAndCommands } from './registrations.js'
import { RouteTracker } from './route-tracker.js'
import { SessionClient } from './session-client.js'
import { StepHooks } from './step-hooks.js'
import { Summarizer } from './summarizer.js'

export { Config } from './config.js'
export const name = 'ctxladder'
export const inject = ['llm', 'tokenMeter', 'sessions']

const SWEEP_INTERVAL_MS = 60_000

export async function apply(ctx, config) {
  const notifier = new Notifier(ctx)
  const hostCheck = new HostCheck(ctx)
  await hostCheck.checkAtStartup()
  if (hostCheck.failure && config.enabled.get()) notifier.reportProblem(hostCheck.failure)
  const python = new PythonProcess({
    requestHandlers: {
      window: (params) => summarizer.resolveContextWindow(params),
      complete: (params) => summarizer.generateSummary(params),
    },
    onFailure(error) {
      summarizer.abortAllRequests()
      notifier.reportProblem(error)
    },
  })
  const engines = new EngineRegistry(ctx, { config, hostCheck, notifier, compactNow: (...args) => stepHooks.compactNow(...args) })
  const client = new SessionClient(ctx, { config, python, notifier, engines })
  const summarizer = new Summarizer(ctx, client)
  const routeTracker = new RouteTracker(ctx, client, notifier)
  const stepHooks = new StepHooks(ctx, { client, engines, hostCheck, notifier, routeTracker })
  const updateRegistrations = registerToolsAndCommands(ctx, { config, client, engines, notifier, routeTracker })
  registerHttpRoutes(ctx, { config, python, client, engines, hostCheck, routeTracker, stepHooks, notifier, updateRegistrations })
  hostCheck.onFailure = (failure) => {
    notifier.reportProblem(failure)
    updateRegistrations()
  }

  /** Removes from the archive the sessions that dsh has deleted. A failed sweep is retried by the next. */
  function sweepArchive(cwd) {
    if (engines.isEnabled) client.callMethod('sweep', { cwd }).catch(() => {})
  }
  const sweepTimer = setInterval(sweepArchive, SWEEP_INTERVAL_MS).unref()
  ctx.inject(['sessionPersistence'], () => sweepArchive())
  ctx.effect(() => () => {
    clearInterval(sweepTimer)
    return python.stop()
  })
  let previousConfigJson = JSON.stringify(getConfigValues(config))
  ctx.on('loader/volatile-update', () => {
    updateRegistrations()
    if (!config.enabled.get()) summarizer.abortAllRequests()
    const configJson = JSON.stringify(getConfigValues(config))
    if (configJson === previousConfigJson) return
    previousConfigJson = configJson
    if (python.isRunning) client.callMethod('sweep').catch(() => {}) // applies a new retention period
    // A problem that the new settings have not solved is reported again by the next step.
    for (const agent of ctx.get('agents')?.list() ?? []) client.getState(agent.session).failure = undefined
    notifier.removeProblems((problem) => problem.sessionId)
  })

  // Wrap engines early: a resumed session may run /compact before its first step.
  ctx.on('agent/created', ({ agent }) => {
    engines.wrapEngine(agent)
    if (!agent.session.header.parentSession) sweepArchive(agent.session.header.cwd)
  })
  // Agents already exist if the plugin is loaded into a running host.
  for (const agent of ctx.get('agents')?.list() ?? []) engines.wrapEngine(agent)
  ctx.on('agent/disposed', ({ agent }) => {
    summarizer.abortRequest(agent.session.id)
    if (python.isRunning) python.callMethod('close', { id: agent.session.id }).catch(() => {})
  })
}
