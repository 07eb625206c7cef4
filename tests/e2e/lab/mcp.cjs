// An MCP server (`serve`) or client (a URL). The tool answers only after the client has seen its progress event.
const sdk = (path) => require(`@modelcontextprotocol/sdk/${path}.js`)

async function serve() {
  const server = new (sdk('server/mcp').McpServer)({ name: 'test', version: '1' })
  let seen
  const acknowledged = new Promise((resolve) => (seen = resolve))
  server.tool('acknowledge', async () => (seen(), { content: [] }))
  server.tool('ping', async ({ sendNotification, _meta }) => {
    await sendNotification({ method: 'notifications/progress', params: { progressToken: _meta.progressToken, progress: 1 } })
    await acknowledged
    return { content: [{ type: 'text', text: 'pong' }] }
  })
  const transport = new (sdk('server/streamableHttp').StreamableHTTPServerTransport)({ sessionIdGenerator: () => 'one' })
  await server.connect(transport)
  require('node:http').createServer((request, response) => transport.handleRequest(request, response)).listen(3001)
}

async function call(url) {
  const client = new (sdk('client/index').Client)({ name: 'test', version: '1' })
  await client.connect(new (sdk('client/streamableHttp').StreamableHTTPClientTransport)(new URL(url)))
  const onprogress = () => (console.log('progress'), client.callTool({ name: 'acknowledge' }).catch(() => {}))
  console.log((await client.callTool({ name: 'ping' }, undefined, { onprogress })).content[0].text)
  await client.close()
}

process.argv[2] === 'serve' ? serve() : call(process.argv[2])
