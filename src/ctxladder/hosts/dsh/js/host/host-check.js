// Checks that this dsh has the interfaces that the plugin uses. They are not a stable API.
import { generated } from './generated.js'
import { listMissingMethods, loadHostExports, readHostVersion } from './host-exports.js'
import { LocalizedError } from './notifier.js'
import { applyReplacements } from './plan-writer.js'
import { createTrialSession, verifyReopening, writeSampleCompactions } from './trial-log.js'

const SERVICE_METHODS = {
  llm: ['resolveModelInfo', 'stream'],
  sessions: ['flush', 'get', 'prepare'],
  tokenMeter: ['estimateMessage', 'measure'],
}
const SESSION_METHODS = ['append', 'deriveEventMessage', 'eventAt', 'requestContext', 'requestHeader', 'snapshotEvents', 'toolHistory']

/** Throws if `names`, a list of missing interfaces, is not empty. */
export function requireNoneMissing(names) {
  if (names.length) throw new LocalizedError('hostInterfaceMissing', { names: names.join(', ') })
}

export class HostCheck {
  version // of dsh
  failure // once set, the plugin leaves every session to the stock engine
  onFailure = () => {}
  #verifiedKinds = new Set() // of replacements

  constructor(ctx) {
    this.ctx = ctx
  }

  get isTested() {
    return this.version === generated.testedHostVersion
  }

  /** Never rejects. */
  async checkAtStartup() {
    const { ctx } = this
    this.version = await readHostVersion()
    await this.#runCheck(async () => {
      const missingMethods = Object.entries(SERVICE_METHODS).flatMap(([name, methods]) => listMissingMethods(name, ctx[name], methods))
      requireNoneMissing([...await loadHostExports(), ...missingMethods])
      const session = createTrialSession(ctx)
      const missingFields = Array.isArray(session.surface?.nodes) ? [] : ['session.surface']
      requireNoneMissing([...listMissingMethods('session', session, SESSION_METHODS), ...missingFields])
      if (session.header.version !== generated.logVersion) {
        throw new LocalizedError('hostLogVersion', { found: session.header.version, expected: generated.logVersion })
      }
      writeSampleCompactions(ctx, session)
      await verifyReopening(session)
    })
  }

  /**
   * On an untested dsh, tries the first replacement of each kind on a copy of `session`, which has
   * real replies and tool results. Throws `failure` if that copy cannot be reopened.
   */
  async checkReplacements(session, replacements, options) {
    if (this.isTested) return
    const kinds = replacements.map(({ how, seqs }) =>
      [how, how === 'shorten' && session.eventAt(seqs[0])?.type, options.turn === null, Boolean(options.commandId)].join())
    if (kinds.every((kind) => this.#verifiedKinds.has(kind))) return
    await this.#runCheck(async () => {
      const copy = createTrialSession(this.ctx, session.snapshotEvents())
      applyReplacements(this.ctx.tokenMeter, copy, replacements, options)
      await verifyReopening(copy)
    })
    if (this.failure) throw this.failure
    kinds.forEach((kind) => this.#verifiedKinds.add(kind))
  }

  async #runCheck(check) {
    try {
      await check()
    } catch (error) {
      const cause = error instanceof LocalizedError ? error : new LocalizedError('hostLogRejected', { cause: error })
      this.failure = new LocalizedError('hostUnsupported', { cause })
      this.onFailure(this.failure)
    }
  }
}
