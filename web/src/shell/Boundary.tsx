import { Alert } from "@mantine/core";
import { Component, type ReactNode } from "react";

interface Props {
  /** When it changes, the children get another try. */
  path: string;
  children: ReactNode;
}

/** Keeps the navigation working when a screen fails. */
export class Boundary extends Component<Props, { error?: Error }> {
  state: { error?: Error } = {};

  static getDerivedStateFromError(error: Error) {
    return { error };
  }

  componentDidCatch(error: Error) {
    reportError(error);
  }

  componentDidUpdate(before: Props) {
    if (this.state.error && before.path !== this.props.path) this.setState({ error: undefined });
  }

  render() {
    if (!this.state.error) return this.props.children;
    return (
      <Alert color="red" title="This screen has failed">
        {this.state.error.message}. Reload the page to try again.
      </Alert>
    );
  }
}
