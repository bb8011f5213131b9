// The connection from a client's plugin to the private proxy of `ctxladder run`.
const { url: gatewayUrl, hasTools } = JSON.parse(process.env.CTXLADDER_RUN_GATEWAY)
const MODEL_ROUTE = /\/(chat\/completions|responses|messages)\/?$/
const MODEL_FIELD = /"model":\s*"([^"]{1,200})"/
const STATE = Symbol.for('ctxladder.run')

// A client may load its plugin more than once, and `fetch` must be wrapped only once.
export const state = (globalThis[STATE] ??= { piSessionId: undefined, isRedirecting: false })

/** A body that is signed, as for Amazon Bedrock, cannot be edited. */
function isModelRequest(url, headers, body) {
  return MODEL_ROUTE.test(url.pathname) && typeof body === 'string' && MODEL_FIELD.test(body)
    && !headers.get('authorization')?.startsWith('AWS4-') && !url.href.startsWith(gatewayUrl)
}

/** Sends every later model request of this process to the proxy, which forwards it to its origin. */
export function redirectModelRequests() {
  if (state.isRedirecting) return
  state.isRedirecting = true
  const originalFetch = globalThis.fetch
  globalThis.fetch = Object.assign((input, options) => {
    if (input instanceof Request || !URL.canParse(input)) return originalFetch(input, options)
    const [url, headers] = [new URL(input), new Headers(options?.headers)]
    if (!isModelRequest(url, headers, options?.body)) return originalFetch(input, options)
    headers.set('x-ctxladder-upstream', url.origin)
    headers.set('x-ctxladder-model', encodeURIComponent(MODEL_FIELD.exec(options.body)[1]))
    if (state.piSessionId) headers.set('x-ctxladder-pi-session-id', state.piSessionId)
    return originalFetch(gatewayUrl + url.pathname + url.search, { ...options, headers })
  }, originalFetch)
}

async function postJson(path, body, signal) {
  const headers = { 'content-type': 'application/json', accept: 'application/json, text/event-stream' }
  const response = await fetch(`${gatewayUrl}/ctxladder/${path}`, { method: 'POST', headers, body: JSON.stringify(body), signal })
  if (!response.ok) throw new Error(`ctxladder: HTTP ${response.status}: ${await response.text()}`)
  return response.json()
}

/** Announces the model of the next request, with the window that the client has for it. */
export function reportModel(model, window) {
  return postJson('model', { model, window: Math.floor(window ?? 0) })
}

async function callMcp(method, params, signal) {
  const { result, error } = await postJson('mcp', { jsonrpc: '2.0', id: 1, method, params }, signal)
  if (error) throw new Error(error.message)
  return result
}

/** Returns the archive tools. Each one's `call` resolves to text, or rejects with the tool's error. */
export async function listTools() {
  const { tools } = hasTools ? await callMcp('tools/list', {}) : { tools: [] }
  return tools.map(({ name, description, inputSchema }) => ({
    definition: { name, description, parameters: inputSchema },
    async call(args, signal) {
      const { content: [{ text }], isError } = await callMcp('tools/call', { name, arguments: args }, signal)
      if (isError) throw new Error(text)
      return text
    },
  }))
}
