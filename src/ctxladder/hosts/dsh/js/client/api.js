// Requests to the routes of host/http-routes.js, and React hooks for them.
const RETRY_INTERVAL_MS = 3000 // after a lost connection
const refetchListeners = new Set()

/** Makes every mounted `useQuery` fetch again. */
function refetchQueries() {
  refetchListeners.forEach((listener) => listener())
}

/** Sends a POST, or a GET if `body` is null. Throws an error with a localized `message` and its `key`. */
async function fetchRoute(t, route, body, signal) {
  const init = body ? { method: 'POST', headers: { 'content-type': 'application/json' }, body: JSON.stringify(body) } : {}
  const response = await fetch(`api/${NAME}/${route}?language=${t('language')}`, { ...init, signal }).catch(() => null)
  const responseBody = await response?.json().catch(() => null)
  if (response?.ok && responseBody) return responseBody
  if (responseBody?.error) throw Object.assign(new Error(responseBody.error), { key: responseBody.key })
  const key = response?.status === 404 ? 'notLoaded' : 'unreachable'
  throw Object.assign(new Error(t(key)), { key })
}

/**
 * Returns `{ data }` or `{ error, previousData }`, or `{}` until the first response.
 *
 * Fetches again every `pollIntervalMs`, and whenever `body` or `dependency` changes. Meanwhile it
 * returns the previous response, unless `cacheKey` has changed.
 */
function useQuery(t, route, body, { pollIntervalMs, dependency, cacheKey = JSON.stringify(body) } = {}) {
  const [state, setState] = useState({})
  const [refetchCount, setRefetchCount] = useState(0)
  useEffect(() => {
    const refetch = () => setRefetchCount((count) => count + 1)
    refetchListeners.add(refetch)
    return () => refetchListeners.delete(refetch)
  }, [])
  useEffect(() => {
    const controller = new AbortController()
    let pollTimer
    async function fetchData() {
      const outcome = await fetchRoute(t, route, body, controller.signal).then((data) => ({ data }), (error) => ({ error }))
      if (controller.signal.aborted) return
      setState((previous) => {
        const previousData = outcome.error && previous.cacheKey === cacheKey ? previous.data ?? previous.previousData : undefined
        return { ...outcome, previousData, cacheKey }
      })
      if (pollIntervalMs || outcome.error?.key === 'unreachable') schedulePoll()
    }
    function schedulePoll() {
      pollTimer = setTimeout(() => (document.hidden ? schedulePoll() : fetchData()), pollIntervalMs ?? RETRY_INTERVAL_MS)
    }
    fetchData()
    return () => {
      controller.abort()
      clearTimeout(pollTimer)
    }
  }, [route, JSON.stringify(body), refetchCount, dependency, t('language')])
  return state.cacheKey === cacheKey && (state.data || state.error) ? state : {}
}

/**
 * Returns `[mutate, { isPending, error, result, completedRoute }]`, for a request that a button sends.
 *
 * `mutate(route, body)` refetches all queries, and resolves to the result, or undefined on an error.
 */
function useMutation(t) {
  const [state, setState] = useState({})
  const mutate = useCallback(async (route, body) => {
    setState({ isPending: true })
    const outcome = await fetchRoute(t, route, body).then((result) => ({ result, completedRoute: route }), (error) => ({ error }))
    setState(outcome)
    refetchQueries()
    return outcome.result
  }, [t])
  return [mutate, state]
}
