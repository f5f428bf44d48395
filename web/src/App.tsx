import { Boxes, Gauge, Layers, ListChecks, Network } from "lucide-react";
import { Route, Switch, useLocation } from "wouter";
import { useViewer } from "./api";
import { Empty, Page } from "./components";
import { Batches } from "./screens/batches/Batches";
import { Report } from "./screens/batches/Report";
import { Fleet } from "./screens/fleet/Fleet";
import { Overview } from "./screens/overview/Overview";
import { Pool } from "./screens/pools/Pool";
import { Pools } from "./screens/pools/Pools";
import { SandboxPage } from "./screens/sandbox/SandboxPage";
import { Sandboxes } from "./screens/sandboxes/Sandboxes";
import { Build } from "./screens/templates/Build";
import { Template } from "./screens/templates/Template";
import { Boundary } from "./shell/Boundary";
import { type Destination, Shell } from "./shell/Shell";

const FOR_EVERYBODY: Destination[] = [
  { label: "Overview", href: "/", icon: Gauge },
  { label: "Sandboxes", href: "/sandboxes", icon: Boxes },
  { label: "Pools and templates", href: "/pools", icon: Layers, also: ["/templates", "/builds"] },
  { label: "Batches", href: "/batches", icon: ListChecks },
];
const FLEET: Destination = { label: "Fleet", href: "/fleet", icon: Network };

export function App() {
  const { isAdmin } = useViewer();
  const [path] = useLocation();
  return (
    <Shell destinations={isAdmin ? [...FOR_EVERYBODY, FLEET] : FOR_EVERYBODY}>
      <Boundary path={path}>
        <Switch>
          <Route path="/" component={Overview} />
          <Route path="/pools" component={Pools} />
          <Route path="/pools/:namespace/:name" component={Pool} />
          <Route path="/templates/:namespace/:owner/:name" component={Template} />
          <Route path="/builds/:namespace/:owner/:id" component={Build} />
          <Route path="/fleet/:tab?" component={Fleet} />
          <Route path="/sandboxes" component={Sandboxes} />
          <Route path="/sandboxes/:id/:tab?" component={SandboxPage} />
          <Route path="/batches" component={Batches} />
          <Route path="/batches/:name" component={Report} />

          <Route>
            <Page title="Not found">
              <Empty title="There is no such page">Choose one from the menu.</Empty>
            </Page>
          </Route>
        </Switch>
      </Boundary>
    </Shell>
  );
}
