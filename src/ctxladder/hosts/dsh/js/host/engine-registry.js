// dsh's stock compaction engines, one per preset. They stay mounted, and the plugin wraps their
// methods `compactIfNeeded` and `compactNow`.
import { requireNoneMissing } from './host-check.js'
import { listMissingMethods } from './host-exports.js'
import { LocalizedError } from './notifier.js'

export const WRAPPED_METHODS = ['compactIfNeeded', 'compactNow']
const MAX_TRIGGERS_PER_STEP = 3 // dsh makes one call, and another plugin may add its own

export class EngineRegistry {
  #stockMethods = new Map() // engine -> its original methods
  #failures = new WeakMap() // engine -> why the plugin leaves its sessions to it
  #triggeredEngines = new WeakSet() // those whose wrapper dsh has called before a step
  #triggerCounts = new WeakMap() // agent -> such calls that no pre-step hook of the plugin preceded
  focusByCommandId = new Map() // the argument of each /compact that is running

  /** `compactNow(stockCompactNow, ...args)` replaces an engine's method while the plugin is enabled. */
  constructor(ctx, { config, hostCheck, notifier, compactNow }) {
    Object.assign(this, { ctx, config, hostCheck, notifier, compactNow })
    ctx.effect(() => () => this.#unwrapEngines())
  }

  get isEnabled() {
    return this.config.enabled.get() && !this.hostCheck.failure
  }

  /** Returns the engine itself rather than its Cordis proxy, or undefined if the preset has none. */
  getEngine(agent) {
    const service = this.ctx.get('agentPresets')?.serviceFor?.(agent, 'compaction') ?? this.ctx.get('compaction')
    return service?.[Symbol.for('cordis.original')] ?? service
  }

  /** Returns why this dsh, or `agent`'s engine, is not supported, if that is so. */
  getFailure(agent) {
    return this.hostCheck.failure ?? this.#failures.get(this.getEngine(agent))
  }

  isAutomatic(agent) {
    return this.getEngine(agent)?.config?.auto !== false
  }

  /** Wraps `agent`'s engine, once. Returns whether the plugin compacts for this agent. */
  wrapEngine(agent) {
    const engine = this.getEngine(agent)
    if (!engine || this.getFailure(agent)) return false
    try {
      requireNoneMissing([...listMissingMethods('compaction', engine, WRAPPED_METHODS), ...listMissingMethods('agent', agent, ['runMaintenance'])])
      if (!this.#stockMethods.has(engine)) this.#replaceMethods(engine)
    } catch (error) {
      this.#rejectEngine(engine, error)
    }
    return this.#isActive(engine)
  }

  /** Like `wrapEngine`, but throws the reason why the plugin does not compact for `agent`. */
  requireEngine(agent) {
    if (this.wrapEngine(agent)) return
    throw this.config.enabled.get() ? this.getFailure(agent) ?? new LocalizedError('noEngine') : new LocalizedError('switchedOff')
  }

  /** Call it when the plugin's pre-step hook starts. */
  recordPreStep(agent) {
    this.#triggerCounts.delete(agent)
  }

  /**
   * Call it once all other pre-step hooks have run. Returns false if dsh has never called the
   * wrapper: it then decides elsewhere when to compact, and both engines would do so.
   */
  verifyTrigger(agent) {
    const engine = this.getEngine(agent)
    if (this.isAutomatic(agent) && !this.#triggeredEngines.has(engine)) {
      this.#rejectEngine(engine, new LocalizedError('hostTriggerMissing', { name: 'compaction.compactIfNeeded' }))
    }
    return this.#isActive(engine)
  }

  /** Does what dsh would do before this step without the plugin. Like dsh, it only logs an error. */
  async runStockEngine(agent, signal) {
    if (!this.config.auto.get() || !this.isAutomatic(agent)) return
    const stock = this.#stockMethods.get(this.getEngine(agent))
    await stock?.compactIfNeeded(agent, 'pressure', signal).catch((error) => this.ctx.logger.warn(error.message))
  }

  #isActive(engine) {
    return this.isEnabled && !this.#failures.has(engine)
  }

  #rejectEngine(engine, cause) {
    this.#failures.set(engine, new LocalizedError('hostUnsupported', { cause }))
    if (this.isEnabled) this.notifier.reportProblem(this.#failures.get(engine))
  }

  #replaceMethods(engine) {
    const stock = Object.fromEntries(WRAPPED_METHODS.map((name) => [name, engine[name].bind(engine)]))
    this.#stockMethods.set(engine, stock)
    engine.compactIfNeeded = async (agent, reason, ...args) => {
      if (reason === 'pressure') this.#recordTrigger(engine, agent)
      // An overflow error reaches the engine only if the plugin could not recover from it.
      const usesStockEngine = !this.#isActive(engine) || (reason === 'context-overflow' && this.config.auto.get())
      return usesStockEngine ? stock.compactIfNeeded(agent, reason, ...args) : null
    }
    engine.compactNow = (...args) => (this.#isActive(engine) ? this.compactNow(stock.compactNow, ...args) : stock.compactNow(...args))
  }

  /** If dsh steps without calling the plugin's hook, nothing would ever compact. */
  #recordTrigger(engine, agent) {
    const triggerCount = (this.#triggerCounts.get(agent) ?? 0) + 1
    this.#triggerCounts.set(agent, triggerCount)
    this.#triggeredEngines.add(engine)
    if (triggerCount > MAX_TRIGGERS_PER_STEP && this.#isActive(engine)) {
      this.#rejectEngine(engine, new LocalizedError('hostTriggerMissing', { name: 'agent/pre-step' }))
    }
  }

  /** The wrappers are own properties, so deleting them exposes the prototype's methods again. */
  #unwrapEngines() {
    for (const engine of this.#stockMethods.keys()) {
      for (const name of WRAPPED_METHODS) delete engine[name]
    }
  }
}
