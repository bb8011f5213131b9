// The OpenCode plugin of `ctxladder run`. OpenCode gets the archive tools through MCP.
import { redirectModelRequests, reportModel } from './gateway.js'

export async function ctxladder() {
  redirectModelRequests()
  return {
    'chat.params': ({ model }) => reportModel(model.api.id, model.limit.input || model.limit.context),
  }
}
