// A plugin that `install` and `doctor` load into an untested dsh. It runs the start-up checks,
// writes `{ failure }` to `config.resultPath`, and ends the process.
import { writeFileSync } from 'node:fs'
import { HostCheck, requireNoneMissing } from './host-check.js'
import { listMissingMethods } from './host-exports.js'
import { WRAPPED_METHODS } from './engine-registry.js'
import { Notifier } from './notifier.js'

export const inject = ['llm', 'tokenMeter', 'sessions', 'compaction']

export async function apply(ctx, { resultPath }) {
  let failure = ''
  try {
    await import('./index.js')
    const hostCheck = new HostCheck(ctx)
    await hostCheck.checkAtStartup()
    if (hostCheck.failure) throw hostCheck.failure.values.cause
    requireNoneMissing(listMissingMethods('compaction', ctx.compaction, WRAPPED_METHODS))
  } catch (error) {
    failure = new Notifier(ctx).formatError(error, 'en')
  }
  writeFileSync(resultPath, JSON.stringify({ failure }))
  process.exit(0)
}
