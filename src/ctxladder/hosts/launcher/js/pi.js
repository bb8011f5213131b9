// The pi extension of `ctxladder run`.
import { listTools, redirectModelRequests, reportModel, state } from './gateway.js'

export default async function activate(pi) {
  redirectModelRequests()
  pi.on('session_start', (_, { sessionManager }) => {
    state.piSessionId = sessionManager.getSessionId()
  })
  pi.on('context', async (_, { model }) => {
    await reportModel(model.id, model.contextWindow)
  })
  for (const { definition, call } of await listTools()) {
    pi.registerTool({
      ...definition,
      label: definition.name,
      execute: async (_, args, signal) => ({ content: [{ type: 'text', text: await call(args, signal) }], details: {} }),
    })
  }
}
