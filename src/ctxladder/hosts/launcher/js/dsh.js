// The dsh plugin of `ctxladder run`. It imports nothing from dsh, so that any version can load it.
import { listTools, redirectModelRequests, reportModel } from './gateway.js'

redirectModelRequests()
const tools = await listTools()

export function apply(ctx) {
  ctx.on('agent/request', async ({ signal }, next) => {
    const request = await next()
    try {
      const { context } = await ctx.get('llm').resolveModelInfo(request.provider, request.model, signal)
      await reportModel(request.model, context?.contextWindow)
    } catch {
      // An error would end the turn. Without a report, the proxy looks the window up itself.
    }
    return request
  })
  ctx.inject(['tools'], (scope) => {
    for (const { definition, call } of tools) {
      scope.effect(() => scope.tools.register({
        ...definition,
        output: { schema: { type: 'string' }, render: (_, text) => [{ type: 'text', text }] },
        execute: (args, { signal }) => call(args, signal),
      }))
    }
  })
}
